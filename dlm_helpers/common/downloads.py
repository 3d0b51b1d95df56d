"""Public data sets, which are fetched from their makers and are no part of this project."""

import hashlib
import os
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from .shipped import cache_folder

HOST = "https://raw.githubusercontent.com"
SECONDS_TO_ANSWER = 30


@dataclass(frozen=True)
class PublicFile:
    """A file on GitHub, pinned by its commit and SHA-256."""

    repository: str  # on GitHub, as owner/name
    commit: str
    path: str
    sha256: str

    def read(self) -> bytes:
        """Return its bytes: from `$DLM_DATA/OWNER/REPO/PATH` if that is set, or else downloaded once and cached."""
        if folder := os.environ.get("DLM_DATA"):
            path = Path(folder, self.repository, self.path).expanduser()
            if not path.is_file():
                raise FileNotFoundError(f"$DLM_DATA is set, but {path} is missing")
            return self.checked(path.read_bytes(), path)
        path = cache_folder() / "public" / self.repository / self.path
        if path.is_file() and self.is_intact(content := path.read_bytes()):
            return content
        content = self.download()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)  # one that is cut short fails its hash, and is fetched again
        return content

    def download(self) -> bytes:
        url = f"{HOST}/{self.repository}/{self.commit}/{quote(self.path)}"
        try:
            with urllib.request.urlopen(url, timeout=SECONDS_TO_ANSWER) as response:
                content = response.read()
        except OSError as error:
            raise ConnectionError(
                f"could not download {url} ({error}). Or put it at $DLM_DATA/{self.repository}/{self.path}"
            ) from None
        return self.checked(content, url)

    def is_intact(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256

    def checked(self, content: bytes, origin: object) -> bytes:
        if not self.is_intact(content):
            raise ValueError(f"{origin} is not the file of commit {self.commit[:7]}: its SHA-256 differs")
        return content
