"""Results that outlive an interrupted benchmark: one line of JSON for each finished run."""

import json
import sys
import time

_START = '{"settings": '


class Journal:
    """Several processes may share one. Delete it after changing what a run would compute."""

    def __init__(self, path):
        self._path = path
        path.touch()
        if not _START.startswith(self._text()[: len(_START)].partition("\n")[0]):
            raise ValueError(f"{str(path)!r} holds something else")

    def run(self, settings, label, compute):
        """The saved result of exactly these settings, or else that of `compute()`, now saved."""
        if (result := self._find(json.loads(json.dumps(settings)))) is None:
            start = time.process_time()
            result = compute() | {"seconds": round(time.process_time() - start, 1)}
            line = json.dumps({"settings": settings, "result": result}) + "\n"
            cut_short = self._text()[-1:] not in ("", "\n")
            with self._path.open("a") as file:
                file.write("\n" * cut_short + line)
            outcome = f"loss {result['loss']:.4f}" if "loss" in result else "done"
            print(f"{label}: {outcome} in {result['seconds']:.0f} s", file=sys.stderr)
        return result

    def _find(self, settings):
        for line in self._text().splitlines():
            try:
                entry = json.loads(line)
                if entry["settings"] == settings:
                    return entry["result"]
            except (ValueError, KeyError, TypeError):
                continue  # a line that was cut short: that run is simply made again
        return None

    def _text(self):
        return self._path.read_text(errors="replace")
