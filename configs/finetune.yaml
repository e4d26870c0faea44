# Fine-tunes a Hugging Face model on your own text:
#   hf download distilbert/distilgpt2 --local-dir distilgpt2 --include '*.json' --include model.safetensors
#   python -m muond tokenize input.txt --tokenizer distilgpt2 --output tokens
#   muonctl submit configs/finetune.yaml --set model.from=distilgpt2 --set data.train=tokens --wait
# For LoRA, add: --set 'model.lora={rank: 8}' --set training.muon.lr=1e-3
model: {from: distilgpt2}
data: {train: tokens, validation_fraction: 0.02, sequence_length: 128}
training:
  steps: 30
  batch_size: 4
  micro_batch_size: 2
  max_grad_norm: 1.0
  optimizer: muon
  # With this scale, Muon takes the rate that AdamW would.
  muon: {lr: 1e-4, adjust_lr_fn: match_rms_adamw, schedule: &schedule {type: linear, warmup_steps: 3}}
  adamw: {lr: 1e-4, schedule: *schedule}
checkpoint: {keep: 1}
resources: {ranks: 2}
