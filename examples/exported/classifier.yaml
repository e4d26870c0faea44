# Any PyTorch module, trained without Python:
#   python examples/exported/classifier.py
#   muonctl submit examples/exported/classifier.yaml --wait
model: {type: exported, from: made/classifier}
data: {train: made/bars.safetensors, validation_fraction: 0.1}
training:
  steps: 200
  batch_size: 32
  optimizer: muon
  muon: {lr: 0.01, schedule: {type: cosine}}
  adamw: {lr: 3e-3, schedule: {type: cosine}}
resources: {ranks: 2, device: cpu}
