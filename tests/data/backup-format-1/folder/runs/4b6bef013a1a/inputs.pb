
K

data.train/tmp/muond-backups/text.txt 66802409fe073ad1f88d9fb174b25aa40bd26a0bc22efc0da60a3d00a5a45656