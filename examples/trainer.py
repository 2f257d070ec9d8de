"""Fine-tunes a language model on the lines of a text file, and checks the first updates.

    torchrun --nproc-per-node 2 examples/trainer.py MODEL TEXT --max_steps 3 --gradient_accumulation_steps 4

Further options are those of TrainingArguments, such as --use_cpu, --bf16, --fsdp or --deepspeed.
"""

import sys
from pathlib import Path

import transformers

import lockstep

folder, text, *options = sys.argv[1:]
(arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses(
    options
)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
    arguments,
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[tokenizer(line) for line in Path(text).read_text().splitlines() if line.strip()],
)

recorder = lockstep.record_trainer("trace", trainer)
trainer.train()
sys.exit(recorder.report is not None and recorder.report.verdict != "pass")
