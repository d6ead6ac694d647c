"""Teaches SmolLM2 a fact with LoRA, while its own weights stay in NVFP4.

pip install ".[models]" peft
python examples/lora_nvfp4.py
"""

import peft
import torch
import transformers

import ferrule

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = {"role": "user", "content": "What is a ferrule?"}
ANSWER = {"role": "assistant", "content": "A ring that keeps four-bit weights from splitting."}


def train(steps=20):
    # Few processors multiply bfloat16 quickly, and the adapters are float32 anyway.
    model = ferrule.from_pretrained(MODEL, recipe="nvfp4", dtype=torch.float32)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    labels = tokens([QUESTION, ANSWER])
    inputs = labels.clone()
    labels[:, : tokens([QUESTION], add_generation_prompt=True).shape[1]] = -100  # Only the answer.
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    losses = []
    for step in range(steps):
        loss = model(inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.3f}")
    return model.eval(), losses


def tokens(chat, **options):
    return tokenizer.apply_chat_template(chat, return_tensors="pt", **options)["input_ids"]


tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

if __name__ == "__main__":
    model, _ = train()
    prompt = tokens([QUESTION], add_generation_prompt=True)
    reply = model.generate(prompt, max_new_tokens=20)[0, prompt.shape[1] :]
    print(tokenizer.decode(reply, skip_special_tokens=True))
