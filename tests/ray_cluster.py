"""A real Ray cluster of two nodes on loopback. It prints its address, and ends when its input closes.

usage: ray_cluster.py CPUS GPUS        what each node declares
"""

import os
import sys

# The second keeps Ray to 127.0.0.1, and the third keeps the other tests from starving its workers.
ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_worker_niceness": "0"}

if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    from ray.cluster_utils import Cluster

    node = {"num_cpus": int(sys.argv[1]), "num_gpus": int(sys.argv[2]), "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
