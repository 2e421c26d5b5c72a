"""The entry point on the Hub. `wormbench publish` stages settings.json and the wheel beside it."""

import json
import os
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

APP_DIRECTORY = Path(__file__).parent
# The Hub's proxies connect from private addresses. Uvicorn takes the last address in
# X-Forwarded-For that is not theirs, so a client cannot spoof its address.
PROXY_NETWORKS = "127.0.0.1,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16"


def main() -> None:
    os.environ.setdefault("FORWARDED_ALLOW_IPS", PROXY_NETWORKS)
    settings = json.loads((APP_DIRECTORY / "settings.json").read_bytes())
    store = Path(os.environ.get("WORMBENCH_STORE", settings["store"]))
    with (
        TemporaryDirectory() as package_directory,
        zipfile.ZipFile(APP_DIRECTORY / settings["wheel"]) as wheel,
    ):
        wheel.extractall(package_directory)
        sys.path.insert(0, package_directory)
        from wormbench_space.benchmarks import load_benchmarks
        from wormbench_space.server import serve

        space_id = os.environ.get("SPACE_ID")
        discussions_url = space_id and f"https://huggingface.co/spaces/{space_id}/discussions"
        serve(
            load_benchmarks(os.environ.get("WORMBENCH_DATA", settings["data"]), {}),
            store,
            # A Space's own disk is wiped at each restart, so listing needs the mounted bucket.
            is_listing_enabled=store.is_dir(),
            operator=os.environ.get("WORMBENCH_OPERATOR", discussions_url),
            repository=os.environ.get("WORMBENCH_REPOSITORY"),
        )


if __name__ == "__main__":
    main()
