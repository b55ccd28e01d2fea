"""Fine-tunes distilgpt2 on Python's reference manual, with Hugging Face's Trainer.

    pip install torch transformers accelerate tqdm
    roundelrun -np 2 python examples/finetune_gpt2.py checkpoints --stop-after 10
    roundelrun -np 2 python examples/finetune_gpt2.py checkpoints

The second job resumes where the first has stopped. SIGTERM stops a job in the same way. The model
is by Hugging Face, and the text, which comes with Python, by the Python Software Foundation.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from transformers.trainer_utils import get_last_checkpoint

import roundel.torch as hvd

MODEL = "distilbert/distilgpt2"
LENGTH = 64
HELD_OUT = 16


class StopTogether(transformers.TrainerCallback):
    """Saves and stops at one step on all ranks."""

    def __init__(self, last_step: int | None) -> None:
        self.last_step = last_step

    def on_step_end(
        self,
        args: transformers.TrainingArguments,
        state: transformers.TrainerState,
        control: transformers.TrainerControl,
        **_: object,
    ) -> None:
        if hvd.is_preempted() or state.global_step == self.last_step:
            control.should_save = control.should_training_stop = True


def load() -> list[dict[str, Tensor]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"])
    return [{"input_ids": row, "labels": row} for row in ids.unfold(0, LENGTH, LENGTH)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2, stops and resumes.")
    parser.add_argument("folder", type=Path, help="for the checkpoints, of 1 GB each")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stop-after", type=int, metavar="STEP")
    options = parser.parse_args()

    dist.init_process_group("roundel")  # The Trainer uses the group that it finds.
    options.folder.mkdir(parents=True, exist_ok=True)
    arguments = transformers.TrainingArguments(
        str(options.folder),
        max_steps=options.steps,
        per_device_train_batch_size=2,
        save_total_limit=1,
        logging_steps=5,
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
    )
    samples = load()
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL),
        arguments,
        train_dataset=samples[:-HELD_OUT],
        eval_dataset=samples[-HELD_OUT:],
        callbacks=[StopTogether(options.stop_after)],
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.folder))
    loss = trainer.evaluate()["eval_loss"]
    if dist.get_rank() == 0:
        print(f"After step {trainer.state.global_step}, the held-out loss is {loss:.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
