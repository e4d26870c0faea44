
D
/tmp/muond-backups/text.txt%66802409fe073ad1f88d9fb174b25aa4-3000 29b87b97cb83951d8a2c4671f4c92c48