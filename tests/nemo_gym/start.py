"""`gym env start ARGS`, on a Ray that stays on loopback. Run by with_gym.sh, in Gym's own Python."""

import os
import sys
import tempfile
from pathlib import Path

if len(Path("/proc/net/route").read_text().splitlines()) > 1:
    sys.exit("This network has a route out. Start Gym through with_gym.sh.")

# Without this file in its home, Ray asks the cloud metadata addresses where it is.
home = Path(tempfile.mkdtemp(dir=Path.cwd()))
(home / "ray_bootstrap_config.yaml").write_text("{}")
os.environ.update(
    HOME=str(home), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", GLOO_SOCKET_IFNAME="lo"
)

import ray  # noqa: E402 (it reads those variables as it is imported)
from nemo_gym.cli.main import main  # noqa: E402

cluster = ray.init(address="local", include_dashboard=False, num_cpus=1, object_store_memory=2**27, _temp_dir=str(home))
try:
    sys.argv[1:] = ["env", "start", *sys.argv[1:], f"+ray_head_node_address='{cluster.address_info['gcs_address']}'"]
    main()
finally:
    ray.shutdown()
