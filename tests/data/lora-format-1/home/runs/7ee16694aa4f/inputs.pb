
F

data.train/srv/example/train.npy 93e8d0fb9c28955ae46fd9b253441081
P
data.validation/srv/example/validation.npy cf4ff7c90daac0b3fb4a1905f1989020
T

model.from$/srv/example/model/model.safetensors bf2ef0cc0a4624f95d5e886527a3597e3b3ebab6745271616b0a21bb6685392d