import importlib
import os
import zlib
from pathlib import Path

import peft
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import Dataset
from transformers import GPT2LMHeadModel, Trainer

import busrun.adapters.ignite
import busrun.adapters.lightning
import busrun.adapters.transformers
from busrun.checkpoint.exports import Export
from busrun.state.modules import load_weights, peft_adapter_of, weights_of
from tests.adapters.parts import Stream, happen, note_hooks, note_load, seed, tell_of_ranks, world


def tiny_gpt(lora=None, drawn=None):
    seed()
    width = 64 if lora is not None else 8
    model = GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=width, n_layer=1, n_head=2))
    if drawn:
        torch.nn.init.normal_(model.get_parameter(drawn[0]), generator=torch.Generator().manual_seed(drawn[1]))
    if lora is None:
        return model
    config = peft.LoraConfig(r=1, fan_in_fan_out=True, task_type="CAUSAL_LM", **lora)
    return peft.get_peft_model(model, config)


class Texts(Dataset):
    def __init__(self, count, log=None):
        self.tokens, self.log = torch.randint(16, (count, 8), generator=torch.Generator().manual_seed(0)), log

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        note_load(self.log, index)
        return {"input_ids": self.tokens[index], "labels": self.tokens[index]}


def masking(samples):
    batch = transformers.default_data_collator(samples)
    return transformers.BatchEncoding({**batch, "input_ids": batch["input_ids"] * (torch.rand(8) > 0.2)})


class Weighing(Trainer):
    """It has a count of its own."""

    # The Trainer's code has that word too.
    events, step = None, 0

    def compute_loss(self, model, *arguments, **keywords):
        loss = super().compute_loss(model, *arguments, **keywords)
        if not model.training:
            return loss
        self.step += 1
        if self.step == 3:
            self.args.max_grad_norm = 0.01
        return loss * happen(self.events, self.state.global_step + 1) / (1 + self.step % 3)


def transformers_job(
    attach,
    events=None,
    epochs=3,
    streams=False,
    device="cpu",
    lora=None,
    patience=None,
    resumes=None,
    output="output",
    log=None,
    drawn=None,
    **options,
):
    tell_of_ranks()
    transformers.logging.disable_progress_bar()
    options = {"eval_strategy": "epoch", "save_strategy": "no", "logging_steps": 1, **options}
    arguments = transformers.TrainingArguments(
        output,
        num_train_epochs=epochs,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        use_cpu=device == "cpu",
        disable_tqdm=True,
        report_to="none",
        **options,
    )
    model, (notes, seen) = tiny_gpt(lora, drawn), note_hooks(transformers.TrainerCallback)
    worker = attach is not None and busrun.adapters.transformers.Callback(**attach)
    stopping = patience and transformers.EarlyStoppingCallback(patience, 9.0)
    texts = Texts((60 if streams == "buffered" else 13) * world(), log)
    trainer = Weighing(
        model,
        arguments,
        masking,
        train_dataset=Stream(texts, 16 if streams == "buffered" else 4) if streams else texts,
        eval_dataset=Texts(2),
        callbacks=[*filter(None, [worker, stopping]), notes],
    )
    trainer.events = events
    if resumes == "last":
        resumes = Path(output).is_dir() and transformers.trainer_utils.get_last_checkpoint(output)
    result = trainer.train(resume_from_checkpoint=resumes or None)
    logged = [(each["step"], each["epoch"], each["loss"]) for each in trainer.state.log_history if "loss" in each]
    files = sorted(each.name for each in Path(output).glob("*"))
    best = Path(trainer.state.best_model_checkpoint or "none", "model.safetensors")
    extra = (
        result.training_loss,
        logged,
        trainer.state.best_metric,
        files,
        best.exists() and zlib.crc32(best.read_bytes()),
    )
    return model, seen, trainer.state.global_step, worker, (None, None), extra


def peft_files(lora, folder, export):
    """Loads an export with PEFT, and saves that as PEFT does."""
    loaded = peft.PeftModel.from_pretrained(tiny_gpt(lora).unload(), export)
    loaded.save_pretrained(folder, save_embedding_layers=False)
    return loaded.state_dict()


def save_pretrained(folder):
    """A model and a tokenizer of bytes, so that nothing is downloaded."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(bytewise.alphabet())}, []))
    tokenizer.pre_tokenizer = bytewise()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=257, n_positions=48, n_embd=32, n_layer=1, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(folder)


def export_resized(folder):
    """The keys of busrun's export, and of PEFT's."""
    save_pretrained(folder)
    model = GPT2LMHeadModel.from_pretrained(folder)
    model.resize_token_embeddings(260)
    model = peft.get_peft_model(model, peft.LoraConfig(r=1, fan_in_fan_out=True, task_type="CAUSAL_LM"))
    Export(weights_of(model), peft_adapter_of(model)).write(Path("busruns"))
    model.save_pretrained("pefts")
    return [sorted(load_file(f"{each}/adapter_model.safetensors")) for each in ("busruns", "pefts")]


def export_prompt(kind):
    """The keys of its weights, its logits, and those of its export."""
    save_pretrained("base")
    config = getattr(peft, kind)(num_virtual_tokens=3, task_type="CAUSAL_LM")
    model, tokens = peft.get_peft_model(GPT2LMHeadModel.from_pretrained("base"), config).eval(), torch.arange(8)[None]
    Export(weights_of(model), peft_adapter_of(model)).write(Path("export"))
    loaded = peft.PeftModel.from_pretrained(GPT2LMHeadModel.from_pretrained("base"), "export").eval()
    load_weights(model, load_file("export/adapter_model.safetensors"))
    return list(weights_of(model)), *(each(tokens).logits.detach() for each in (model, loaded))


def export_pruned():
    """AdaLoRA's logits, and those of its export."""
    save_pretrained("base")
    config = peft.AdaLoraConfig(
        init_r=4, target_r=1, tinit=0, tfinal=1, total_step=2, target_modules=["c_attn"], fan_in_fan_out=True
    )
    model, tokens = peft.get_peft_model(GPT2LMHeadModel.from_pretrained("base"), config).eval(), torch.arange(8)[None]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(2):
        model(tokens).logits.square().sum().backward()
        optimizer.step()
        model.base_model.update_and_allocate(step)
    assert config.rank_pattern
    Export(weights_of(model), peft_adapter_of(model)).write(Path("export"))
    loaded = peft.PeftModel.from_pretrained(GPT2LMHeadModel.from_pretrained("base"), "export").eval()
    return [each(tokens).logits.detach() for each in (model, loaded)]


def unfreeze_base_layer(framework, attach, layer):
    model = tiny_gpt({})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with busrun.attach(state={"model": model, "optimizer": optimizer}, **attach) as run:
        for step in run.batches(range(4)):
            model.transformer.get_submodule(layer).requires_grad_(step >= 2)
            model(torch.arange(8)[None]).logits.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def merge_into_base(framework, attach):
    """As ReLoRA does. Nothing of the base ever needs a gradient."""
    model = tiny_gpt({})
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1)
    with busrun.attach(state={"model": model, "optimizer": optimizer}, **attach) as run:
        for step in run.batches(range(3)):
            model(torch.arange(8)[None]).logits.sum().backward()
            optimizer.step()
            if step == 1:
                model.transformer.h[0].attn.c_attn.weight.data += 1
    return model.state_dict()


def train_base_layer_and_freeze():
    """Another is trainable for a while too, and never trained."""
    model, restarted = tiny_gpt({}), tiny_gpt({})
    norm = model.transformer.ln_f.requires_grad_(True)
    weights_of(model)
    model(torch.arange(8)[None]).logits.sum().backward()
    torch.optim.SGD([norm.bias], lr=1).step()
    norm.requires_grad_(False)
    Export(weights_of(model), peft_adapter_of(model)).write(Path("adapter"))
    load_weights(restarted, weights_of(model))
    loaded = peft.PeftModel.from_pretrained(tiny_gpt({}).unload(), "adapter")
    return model.state_dict(), loaded.state_dict(), list(weights_of(restarted))


def run_lora_example(bus, worker):
    os.environ |= {"BUSRUN_BUS": str(bus), "BUSRUN_NAME": worker}
    importlib.import_module("busrun.examples.lora").train("base", steps=200, output=f"{worker}-output")


def train_with_trl(framework, attach, events=None):
    """`framework` is DPO, or GRPO that generates once for two steps."""
    import datasets
    import trl

    class Events(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            happen(events, state.global_step)

    seed()
    rows = [{"prompt": f"{n} is", "chosen": f" {n}", "rejected": " not" * n} for n in range(1, 9)]
    common = {"max_steps": 6, "per_device_train_batch_size": 2, "learning_rate": 0.01, "save_strategy": "no"}
    common |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": "none"}
    callbacks = [Events(), *([busrun.adapters.transformers.Callback(**attach)] if attach else [])]
    parts = {"train_dataset": datasets.Dataset.from_list(rows), "callbacks": callbacks}
    if framework == "GRPO":
        common |= {"num_generations": 2, "steps_per_generation": 2, "max_completion_length": 4}

        def reward(completion_ids, **_):
            return [sum(each) / 1000 for each in completion_ids]

        trainer = trl.GRPOTrainer("base", reward, trl.GRPOConfig("output", **common), **parts)
    else:
        trainer = trl.DPOTrainer("base", args=trl.DPOConfig("output", **common), **parts)
    trainer.train()
    return trainer.model.state_dict()
