"""Trains a tiny model with the real tqdm, Lightning and Trainer, and keeps what each prints and its losses.

`python real_trainers.py FOLDER` writes NAME.log and NAME.json for each case. They share one process, since
the imports take longer than the training.
"""

import contextlib
import json
import logging
import sys
from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from torch.utils.data import DataLoader
from tqdm import tqdm

EPOCHS, BATCHES, BATCH_SIZE = 3, 8, 4


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(8, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x).squeeze(-1) - labels).square().mean()}


def examples(batches):
    torch.manual_seed(batches)
    return [{"x": x, "labels": x.sum()} for x in torch.randn(batches * BATCH_SIZE, 8)]


def loader(batches=BATCHES):
    return DataLoader(examples(batches), BATCH_SIZE)


def tqdm_loop(*, one_bar=False, describes=False, seconds_between_counts=0):
    """A bar for each epoch that wraps the data, or one bar for the run that is updated by hand."""
    model, kept = Model(), {"train": [], "val": []}
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    bar = tqdm(total=EPOCHS * BATCHES, desc="Steps", mininterval=0) if one_bar else None
    for epoch in range(EPOCHS):
        title = f"Epoch {epoch + 1}/{EPOCHS}"
        batches = loader() if one_bar else tqdm(loader(), desc=title, mininterval=seconds_between_counts)
        for batch in batches:
            loss = model(**batch)["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            kept["train"].append(loss.item())
            if one_bar:
                bar.update()
                bar.set_postfix(step_loss=loss.item(), lr=0.02)
            elif describes:
                batches.set_description(f"epoch {epoch} loss {loss.item():.4f}")
            else:
                batches.set_postfix(loss=loss.item())
        held_out = tqdm(loader(3), desc="Validation", mininterval=0, leave=False)
        losses = []
        for batch in held_out:
            losses.append(model(**batch)["loss"].item())
            held_out.set_postfix(loss=losses[-1])
        kept["val"].append(sum(losses) / len(losses))
        tqdm.write(f"Epoch {epoch + 1}: val_loss {kept['val'][-1]:.4f}")
    if one_bar:
        bar.close()
    return kept


class Module(lightning.LightningModule):
    def __init__(self, on_epoch):
        super().__init__()
        self.model, self.on_epoch, self.kept = Model(), on_epoch, {"train": [], "val": []}

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.log("train_loss", loss, prog_bar=True, on_step=True, on_epoch=self.on_epoch)
        self.kept["train"].append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch)["loss"], prog_bar=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.kept["val"].append(self.trainer.callback_metrics["val_loss"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


def lightning_fit(*, on_epoch=True, bar=TQDMProgressBar, **options):
    module = Module(on_epoch)
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        callbacks=[bar()],
        **options,
    )
    trainer.fit(module, loader(), loader(3))
    return module.kept


def hugging_face_train(folder, *, resume=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=0.02,
        logging_steps=2,
        eval_strategy="epoch",
        save_steps=10,
        use_cpu=True,
        report_to=[],
        **options,
    )
    trainer = transformers.Trainer(
        Model(), arguments, train_dataset=examples(BATCHES), eval_dataset=examples(3)
    )
    trainer.train(resume_from_checkpoint=resume and str(folder / resume))
    history = trainer.state.log_history
    return {
        "steps": [row["step"] for row in history if "loss" in row],
        "train": [row["loss"] for row in history if "loss" in row],
        "val": [row["eval_loss"] for row in history if "eval_loss" in row],
    }


def main(folder):
    output = folder / "trainer"
    cases = {
        "tqdm": tqdm_loop,
        "tqdm_throttled": lambda: tqdm_loop(seconds_between_counts=1000),
        "tqdm_description": lambda: tqdm_loop(describes=True),
        "tqdm_one_bar": lambda: tqdm_loop(one_bar=True),
        "lightning": lightning_fit,
        "lightning_steps_only": lambda: lightning_fit(on_epoch=False),
        "lightning_validates_often": lambda: lightning_fit(val_check_interval=4),
        "lightning_rich": lambda: lightning_fit(bar=RichProgressBar),
        "trainer": lambda: hugging_face_train(output),
        "trainer_resumed": lambda: hugging_face_train(output, resume="checkpoint-10"),
        "trainer_no_bar": lambda: hugging_face_train(output, disable_tqdm=True),
        "trainer_no_bar_resumed": lambda: hugging_face_train(
            output, resume="checkpoint-10", disable_tqdm=True
        ),
    }
    logging.disable(logging.WARNING)
    for name, train in cases.items():
        with (
            (folder / f"{name}.log").open("w", encoding="utf-8") as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
        ):
            kept = train()
        (folder / f"{name}.json").write_text(json.dumps(kept))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
