"""Download the official recordings from DANDI:000776 or its CSV mirror, with a cache."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import remfile
import requests
from requests.adapters import HTTPAdapter, Retry
from rich.console import Console
from rich.progress import track

from wormbench.errors import WormbenchError
from wormbench.io.files import CacheSubdirectory, compute_digest, get_cache_directory
from wormbench.worms.sources.nwb import read_nwb
from wormbench.worms.sources.recording import ReadOptions, Recording, read_npz, write_npz
from wormbench.worms.sources.table import read_table_recordings

PARALLEL_DOWNLOADS = 4
TIMEOUT_SECONDS = (15, 120)
RETRY = Retry(total=6, connect=2, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504))


DANDI_API_URL = "https://api.dandiarchive.org/api"
DANDISET = "dandisets/000776/versions/0.241009.1509"
MAX_PAGES = 100


MIRROR_URL = (
    "https://raw.githubusercontent.com/Shavit-Lab/celegans_connectome_analysis/"
    "321bb8366c68de8485b858df9bc756dab6b12152/data/observed_func"
)


def fetch_url(url: str) -> requests.Response:
    """Send a GET request with retries. Raise for an error status."""
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=RETRY))
        response = session.get(url, timeout=TIMEOUT_SECONDS)
    response.raise_for_status()
    return response


def fetch_recordings(
    cache_files: Sequence[Path], fetch: Callable[[Path], Recording], use_processes: bool = False
) -> list[Recording]:
    """Read each cache file, first calling `fetch` to fill those that are missing or damaged."""
    from joblib import Parallel, delayed

    def download(path: Path) -> Path:
        write_npz(fetch(path), path)
        return path

    recordings = {}
    for path in cache_files:
        with suppress(WormbenchError):
            recordings[path] = read_npz(path)
    if missing_paths := [path for path in cache_files if path not in recordings]:
        backend = "loky" if use_processes else "threading"
        pool = Parallel(PARALLEL_DOWNLOADS, backend, return_as="generator", batch_size=1)
        downloaded_paths = pool(map(delayed(download), missing_paths))
        for path in track(
            downloaded_paths, "Animals", len(missing_paths), console=Console(stderr=True)
        ):
            recordings[path] = read_npz(path)
    return [recordings[path] for path in cache_files]


def read_dandi() -> list[Recording]:
    """Read the official recordings with range requests, which skip the images."""
    assets_url = (
        f"{os.environ.get('WORMBENCH_DANDI_API', DANDI_API_URL).rstrip('/')}/{DANDISET}/assets/"
    )

    def fetch(cache_file: Path) -> Recording:
        asset = assets[cache_file]
        urls = fetch_url(f"{assets_url}{asset['asset_id']}/").json()["contentUrl"]
        # The API's own link redirects to the bucket, which would double every request.
        url = min(urls, key=lambda url: url.endswith("/download/"))
        with remfile.File(url, size=asset["size"]) as file:
            return read_nwb(file, cache_file.stem)

    try:
        assets = {_get_cache_path(asset): asset for asset in _list_assets(assets_url)}
        # h5py holds one lock while it waits for a file, so threads would run serially.
        return fetch_recordings(list(assets), fetch, use_processes=True)
    except Exception as error:  # remfile raises plain Exception
        raise WormbenchError(
            f"Reading from DANDI failed: {error}\nFinished animals are kept, so running it again "
            "resumes. Or use the public CSV export: wormbench data build --from mirror"
        ) from None


def read_mirror(checksums: Mapping[str, str]) -> list[Recording]:
    """Read the mirror's CSV files. `checksums` maps each file name to its SHA-256."""
    base_url = os.environ.get("WORMBENCH_MIRROR", MIRROR_URL).rstrip("/")
    names = {
        get_cache_directory()
        / CacheSubdirectory.MIRROR
        / sha256[:16]
        / f"{name.partition('_ses-')[0]}.npz": name
        for name, sha256 in checksums.items()
    }

    def fetch(cache_file: Path) -> Recording:
        name = names[cache_file]
        try:
            content = fetch_url(f"{base_url}/{quote(name)}").content
        except requests.RequestException as error:
            raise WormbenchError(
                f"Downloading from the mirror failed: {error}\nFinished animals are kept, so "
                "running the command again resumes."
            ) from None
        if hashlib.sha256(content).hexdigest() != checksums[name]:
            raise WormbenchError(
                f"The mirror's {name} does not match its checksum, so it was not used. "
                "Try again, or use: wormbench data build --from dandi"
            )
        with TemporaryDirectory() as directory:
            (Path(directory) / name).write_bytes(content)
            return read_table_recordings(Path(directory) / name, ReadOptions())[0]

    return fetch_recordings(list(names), fetch)


def _list_assets(url: str) -> Iterator[dict[str, Any]]:
    for _ in range(MAX_PAGES):
        page = fetch_url(url).json()
        yield from (asset for asset in page["results"] if asset["path"].endswith(".nwb"))
        if not (url := page["next"]):
            return
    raise WormbenchError(f"the list of files has more than {MAX_PAGES} pages")


def _get_cache_path(asset: dict[str, Any]) -> Path:
    animal_id = Path(asset["path"].partition("/")[0]).name
    return (
        get_cache_directory()
        / CacheSubdirectory.DANDI
        / compute_digest(asset["asset_id"])[:16]
        / f"{animal_id}.npz"
    )
