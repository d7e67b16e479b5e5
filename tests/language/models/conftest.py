import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from language.models.model_support import use_minilm

from secure_memory.language.models.hub import DEFAULT


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A directory for models that does not exist yet."""
    monkeypatch.setenv("SECURE_MEMORY_MODELS", str(tmp_path / "home" / "models"))
    return tmp_path / "home" / "models"


@pytest.fixture
def minilm_folder():
    with pytest.MonkeyPatch.context() as patch:
        use_minilm(patch)
        return DEFAULT.folder


@pytest.fixture
def hub(home, monkeypatch):
    """A mirror that redirects to its files, as the real hub does."""
    state = SimpleNamespace(files={}, asked=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, is_first = self.path.rpartition("/")[2], self.path.startswith("/mirror/")
            # Two repositories may each have a file of this name.
            if is_first and (own := f"{self.path.split('/')[3]}/{name}") in state.files:
                name = own
            name = name if is_first else self.path.removeprefix("/files/")
            state.asked += [self.path] * is_first
            self.send_response(302 if is_first else 200 if name in state.files else 404)
            self.send_header("Location", f"/files/{name}")
            self.end_headers()
            self.wfile.write(b"" if is_first else state.files.get(name, b""))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{server.server_port}/mirror/"
        monkeypatch.setenv("HF_ENDPOINT", state.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        server.shutdown()
