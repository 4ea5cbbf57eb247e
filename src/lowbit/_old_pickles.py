"""Lets pickles from earlier releases find the classes that have moved since.

A pickle names each class by its module. In 0.1, the result of `quantize` named the two below.
The optimizers, `Codebook`, `Slot`, `Quantized`, `MemoryReport` and the embeddings are named by
pickles too, and are where they were. To move one, add its old module here.
"""

import sys

from lowbit.ir import expr
from lowbit.state import storage

sys.modules.update({"lowbit.expr": expr, "lowbit.storage": storage})
