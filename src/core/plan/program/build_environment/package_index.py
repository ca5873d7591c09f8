"""A client of a package index's simple API."""

from __future__ import annotations

import base64
import http.client
import os
import re
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from build import Build, Failure

ATTEMPTS = 3
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Login:
    username: str
    password: str

    @staticmethod
    def of_site() -> Login | None:
        username = os.environ.get("GPUJOB_PYTHON_INDEX_USERNAME", "").rstrip("\r\n")
        password = os.environ.get("GPUJOB_PYTHON_INDEX_PASSWORD", "").rstrip("\r\n")
        if not username and not password:
            return None
        return Login(username or "__token__", password)


@dataclass(frozen=True)
class Download:
    # The URL after redirects.
    url: str
    body: bytes


class Index:
    def __init__(self, url: str, login: Login | None = None) -> None:
        if "://" not in url:
            url = Path(url).absolute().as_uri()
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise Failure("The URL of a package index is not valid. Check the step's variables.") from error
        if parts.username or parts.password:
            login = Login(unquote(parts.username or ""), unquote(parts.password or ""))
        self.url = without_login(url)
        self.host = parts.hostname
        self.login = login

    def files(self, package: str) -> dict[str, str]:
        """The URL of each of a package's files, by the file's name."""
        page_name = "index.html" if self.url.startswith("file:") else ""
        page = self.get(f"{self.url.rstrip('/')}/{package}/{page_name}")
        if page is None:
            return {}
        parser = LinkParser()
        parser.feed(page.body.decode(errors="replace"))
        urls = [urldefrag(urljoin(page.url, link)).url for link in parser.links]
        return {file_name(url): url for url in urls}

    def get(self, url: str) -> Download | None:
        """Returns None if there is nothing at the URL."""
        opener = urllib.request.build_opener(LoginHandler(self))
        request = urllib.request.Request(url, headers={"Accept": "text/html, */*;q=0.1"})
        fix = "Check that the agents can reach the index, and that they trust its certificate."
        for attempt in range(ATTEMPTS):
            time.sleep(attempt)
            try:
                with opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                    return Download(response.url, response.read())
            except urllib.error.HTTPError as error:
                cause = str(error)
                if error.code == 404:
                    return None
                if error.code in (401, 403):
                    fix = "Put the index's `username` and `password` in the namespace's Secret gpujob-python-index."
                    break
            except (OSError, ValueError, http.client.HTTPException) as error:
                cause = str(error)
                if isinstance(getattr(error, "reason", None), FileNotFoundError):
                    return None
        raise Failure(f"Cannot get {without_login(url)}: {cause}. {fix}")


class LoginHandler(urllib.request.BaseHandler):
    """Adds the login to requests for the index's own host. Links and redirects may lead to other hosts."""

    def __init__(self, index: Index) -> None:
        self.index = index

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        login = self.index.login
        target, own = urlsplit(request.full_url), urlsplit(self.index.url)
        if login and target.scheme == own.scheme and target.netloc == own.netloc:
            encoded = base64.b64encode(os.fsencode(f"{login.username}:{login.password}")).decode()
            request.add_unredirected_header("Authorization", f"Basic {encoded}")
        return request

    https_request = http_request


class LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        link = dict(attrs).get("href")
        if tag == "a" and link:
            self.links.append(link)


def file_name(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2])


def without_login(text: str) -> str:
    """Removes the login from every URL in a text."""
    return re.sub(r"://[^/\s\"']*@", "://", text)


def default_indexes(build: Build) -> list[Index]:
    """The indexes that can take the place of uv's default. Packages come from the first."""
    indexes = []
    for variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        if os.environ.get(variable):
            # uv also takes the form NAME=URL.
            indexes.append(Index(re.sub(r"^[\w.-]+=", "", os.environ[variable])))
    if build.site_index:
        site = Index(build.site_index, Login.of_site())
        for index in indexes:
            if index.host == site.host and index.login is None:
                index.login = site.login
        indexes.append(site)
    if os.environ.get("PIP_INDEX_URL"):
        indexes.append(Index(os.environ["PIP_INDEX_URL"]))
    return indexes
