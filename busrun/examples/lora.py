"""distilgpt2 learns the Python language reference with LoRA, in TRL's SFTTrainer. It needs peft and trl."""

from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

import busrun.adapters.transformers


def train(model: str = "distilbert/distilgpt2", steps: int = 100, output: str = "output") -> None:
    # The adapter's first weights are drawn before the Trainer seeds anything.
    set_seed(0)
    paragraphs = sorted({each for text in topics.values() for each in text.split("\n\n") if len(each) > 200})
    arguments = SFTConfig(
        output,
        max_steps=steps,
        max_length=48,
        per_device_train_batch_size=4,
        learning_rate=2e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
    )
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_dict({"text": paragraphs}),
        peft_config=LoraConfig(r=4, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM"),
        callbacks=[busrun.adapters.transformers.Callback()],
    )
    trainer.train()


if __name__ == "__main__":
    train()
