"""Runs in an environment with transformers: prints its greedy answers to some chats."""

import json
import sys

import torch
import transformers

name, count, *questions = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
answers = []
for question in questions:
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=int(count))
    new_tokens = tokens[0, inputs["input_ids"].shape[1] :]
    answers.append(tokenizer.decode(new_tokens, skip_special_tokens=True))
print(json.dumps(answers))
