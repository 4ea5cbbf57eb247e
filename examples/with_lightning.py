"""Lightning, with mixed precision and clipping."""

import lightning
import torch
from torch import nn

import lowbit


class Autoencoder(lightning.LightningModule):
    def __init__(self, optimizer_class):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
        self.optimizer_class = optimizer_class

    def training_step(self, batch, index):
        self.loss = nn.functional.mse_loss(self.layers(batch), batch)
        return self.loss

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), lr=1e-2)


def train(optimizer_class=lowbit.AdamW, epochs=2, checkpoint=None):
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        devices=1,
        precision="bf16-mixed",
        gradient_clip_val=0.1,
        logger=False,
        enable_checkpointing=False,
    )
    loader = torch.utils.data.DataLoader(torch.randn(640, 64), batch_size=32)
    trainer.fit(Autoencoder(optimizer_class), loader, ckpt_path=checkpoint)
    return trainer


if __name__ == "__main__":
    print(f"loss {train().lightning_module.loss.item():.3f}")
