"""python make_system.py FOLDER [FRAMES]: two shaken water molecules, with a Morse potential."""

import sys
from pathlib import Path

import numpy as np

MOLECULE = np.array([[0.0, 0.0, 0.0], [0.96, 0.0, 0.0], [-0.24, 0.93, 0.0]])


def write_system(folder: Path, frames: int = 16, seed: int = 0) -> None:
    rest = np.concatenate([MOLECULE + 2.0, MOLECULE + np.array([2.3, 2.4, 4.0])])
    places = rest + np.random.default_rng(seed).normal(0, 0.08, (frames, 6, 3))
    apart = places[:, :, None] - places[:, None]
    is_pair = 1 - np.eye(6)
    distance = np.linalg.norm(apart, axis=-1) + np.eye(6)
    decay = np.exp(-1.5 * (distance - 1.0)) * is_pair
    arrays = {
        "coord": places,
        "box": np.tile(8.0 * np.eye(3), (frames, 1, 1)),
        "energy": (decay**2 - 2 * decay).sum((1, 2)) / 2,
        "force": ((3.0 * (decay**2 - decay) / distance)[..., None] * apart).sum(2),
    }
    (folder / "set.000").mkdir(parents=True)
    for name, array in arrays.items():
        np.save(folder / "set.000" / name, array.reshape(frames, -1))
    (folder / "type.raw").write_text("0\n1\n1\n" * 2)
    (folder / "type_map.raw").write_text("O\nH\n")


if __name__ == "__main__":
    write_system(Path(sys.argv[1]), *map(int, sys.argv[2:]))
