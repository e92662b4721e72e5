"""Downloads the WSI-VQA benchmark from pinned commits of its public sources."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from urllib.parse import quote

import httpx2
from tqdm import tqdm

from w2t_hf.files import claim_folder

BASE_URL = "https://raw.githubusercontent.com"
# In the form of `sha256sum`, with paths relative to the download.
CHECKSUMS = Path(__file__).with_name("benchmark_files.txt")
SOURCES = {
    "wsi-vqa": "cpystan/WSI-VQA/8f708aeb74edaf317a96c2a4cdf3b7c6e6bb0f1f/dataset/WSI_captions",
    "hipt": "mahmoodlab/HIPT/c22f0ecf40fe6bba965e7c79d48808d1cf6a66c8/3-Self-Supervised-Eval/embeddings_slide_lib/"
    "vit256mean_tcga_slide_embeddings",
    "clinical/biotab": "OmnesRes/onco_lnc/e8d20e43026ffe4651bd25783db36cabc2c1519f/tcga_data/BRCA/clinical",
}
BENCHMARK_TERMS = (
    "Questions: WSI-VQA, by Chen et al. (github.com/cpystan/WSI-VQA, commit 8f708ae). A language model wrote the "
    "closed ones. No licence is stated.",
    "Slides and clinical data: TCGA-BRCA, open access. The GDC Biotab tables are the copy in "
    "github.com/OmnesRes/onco_lnc, commit e8d20e4.",
)
# For the downloaded bags only, so a build on other features leaves it out.
HIPT_BAG_TERMS = (
    "Bags: HIPT's region features (github.com/mahmoodlab/HIPT, commit c22f0ec), for non-commercial use. "
    "HIPT was pre-trained on TCGA without labels, probably on these slides too."
)
_WORKERS = 8
_RETRY_SECONDS = (0.5, 2, 8)


def download_benchmark(folder: str | Path, *, base_url: str = BASE_URL, checksums: Path = CHECKSUMS) -> Path:
    """Fill `folder` with wsi-vqa/, hipt/ and clinical/biotab/. Run again, it fetches only what is missing or wrong."""
    folder = claim_folder(folder, "download")
    listed = {name: digest for digest, name in map(str.split, checksums.read_text(encoding="utf-8").splitlines())}
    missing = [name for name, digest in listed.items() if not _matches(folder / name, digest)]
    # A byte range counts the bytes as they are sent, so they must not be compressed.
    client = httpx2.Client(headers={"Accept-Encoding": "identity"}, follow_redirects=True, timeout=30)
    with client, ThreadPoolExecutor(_WORKERS) as pool:
        jobs = [pool.submit(_fetch, client, _url(base_url, name), folder / name, listed[name]) for name in missing]
        try:
            done = len(listed) - len(missing)
            for job in tqdm(as_completed(jobs), "Downloading", len(listed), initial=done, unit="file", disable=None):
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)
    return folder


def _url(base_url: str, name: str) -> str:
    part, _, file = name.rpartition("/")
    return f"{base_url.rstrip('/')}/{SOURCES[part]}/{quote(file)}"


def _matches(path: Path, digest: str) -> bool:
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == digest


def _fetch(client: httpx2.Client, url: str, path: Path, digest: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    for pause in (0, *_RETRY_SECONDS):
        time.sleep(pause)
        try:
            _continue(client, url, partial)
        except httpx2.HTTPStatusError as error:
            cause = f"the server answered {error.response.status_code}"
            if error.response.is_client_error and error.response.status_code != httpx2.codes.TOO_MANY_REQUESTS:
                break
        except httpx2.RequestError as error:
            cause = str(error) or type(error).__name__
        else:
            if _matches(partial, digest):
                partial.replace(path)
                return
            partial.unlink()
            cause = "its checksum is not that of the pinned file"
    raise OSError(
        f"Could not download {url}: {cause}. Run the command again to go on from here, or read a copy with --from."
    )


def _continue(client: httpx2.Client, url: str, partial: Path) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    with client.stream("GET", url, headers={"Range": f"bytes={have}-"} if have else None) as response:
        if have and response.status_code == httpx2.codes.RANGE_NOT_SATISFIABLE:
            return  # Nothing is left to fetch. The checksum decides whether what is here is right.
        response.raise_for_status()
        with partial.open("ab" if response.status_code == httpx2.codes.PARTIAL_CONTENT else "wb") as file:
            file.writelines(response.iter_bytes())
