# The daemon's config: muond.yaml in its state folder, or the file given with --config. Every key is
# optional, and relative paths start at this file.

# The dashboard and /metrics, where deploy/prometheus.yml expects them.
http_address: 127.0.0.1:9465

# A submit is refused while this many runs wait.
max_queued: 1000

# For other users and other hosts; the Unix socket is the daemon's user's alone. Whoever has the
# token can run code as that user.
#tcp:
#  address: 10.0.0.1:7070
#  token_file: token        # openssl rand -hex 32 > token; chmod 600 token
#  tls_cert: cert.pem       # valid for the address; not needed on loopback
#  tls_key: key.pem

# Either list the hosts, which share the state folder and need `tcp`. The default is this host, with
# all of its cores and GPUs.
#hosts:
#  - {name: localhost, cpus: 32, gpus: 8}
#  - {name: node2, cpus: 32, gpus: 8}
#launch_agent: ssh
#mpirun_args: [--mca, btl_tcp_if_include, 10.0.0.0/24]

# Or let Slurm place the runs. Its nodes too share the state folder and need `tcp`.
#launcher: slurm
#slurm:
#  sbatch_args: [--partition=gpu, "--time=4:00:00", --mem-per-cpu=32G]
#  gpus_per_node: 8
#  save_seconds: 300        # before the time limit, a run saves and requeues
