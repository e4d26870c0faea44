# The S3 server that backups are tested against.
channels: [conda-forge, nodefaults]
dependencies: [seaweedfs=4]
