"""A W&B server on the loopback interface, with just the queries that the real client makes."""

import contextlib
import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ENTITY, PROJECT = "team", "pretraining"


@dataclass
class MockRun:
    history: list[dict]
    """Rows, each with its `_step`."""
    config: dict = field(default_factory=dict)
    display_name: str | None = None
    group: str | None = None
    state: str = "finished"
    last_step: int | None = None
    """What the server claims; by default the last row's."""


class WandbMock:
    """Answers each GraphQL operation with the method `answer_<its name>`."""

    def __init__(self):
        self.runs: dict[str, MockRun] = {}
        self.operations: list[str] = []
        self.url = ""
        self.refuse_login = False

    def environment(self, home):
        """The variables that point a client here, and keep its files under `home`."""
        folders = ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "HOME")
        return {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_MODE": "online",
            "NO_PROXY": "127.0.0.1",
            **dict.fromkeys(folders, str(home)),
        }

    def receive(self, path, body):
        """The status and the JSON of the reply."""
        if path != "/graphql":
            return 404, {}
        if self.refuse_login:
            return 401, {"errors": [{"message": "user is not logged in"}]}
        return 200, self.answer(json.loads(body))

    def answer(self, request):
        named = re.search(r"(?:query|mutation)\s+(\w+)", request.get("query", ""))
        operation = named[1] if named else ""
        self.operations.append(operation)
        method = getattr(self, f"answer_{operation}", None)
        if method is None:
            return {"errors": [{"message": f"The mock does not know {operation!r}."}]}
        return {"data": method(request.get("variables") or {})}

    def answer_Viewer(self, variables):
        viewer = {"id": "1", "entity": ENTITY, "username": ENTITY, "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer}

    answer_GetDefaultEntity = answer_Viewer

    def answer_Run(self, variables):
        name = variables["name"]
        return self._in_project(variables, run=self._node(name) if name in self.runs else None)

    def answer_Runs(self, variables):
        group = json.loads(variables["filters"]).get("group")
        edges = [
            {"node": self._node(id), "cursor": id} for id, run in self.runs.items() if run.group == group
        ]
        page = {"edges": edges, "pageInfo": {"endCursor": None, "hasNextPage": False}}
        return self._in_project(variables, runCount=len(edges), readOnly=False, runs=page)

    def answer_RunHistoryKeys(self, variables):
        run = self.runs[variables["name"]]
        last = max((row["_step"] for row in run.history), default=-1)
        return self._in_project(variables, run={"historyKeys": {"lastStep": run.last_step or last}})

    def answer_RunParquetHistory(self, variables):
        live = [{"_step": row["_step"]} for row in self.runs[variables["runName"]].history]
        return self._in_project(variables, run={"parquetHistory": {"parquetUrls": [], "liveData": live}})

    def answer_HistoryPage(self, variables):
        history = self.runs[variables["run"]].history
        rows = [row for row in history if variables["minStep"] <= row["_step"] < variables["maxStep"]]
        # Like the service, thin out a range that holds more rows than were asked for.
        stride = -(-len(rows) // variables["pageSize"]) or 1
        return self._in_project(variables, run={"history": [json.dumps(row) for row in rows[::stride]]})

    def _in_project(self, variables, **content):
        known = (variables["entity"], variables["project"]) == (ENTITY, PROJECT)
        return {"project": content if known else None}

    def _node(self, id):
        run = self.runs[id]
        return {
            "id": f"storage-{id}",
            "name": id,
            "displayName": run.display_name or id,
            "state": run.state,
            "group": run.group,
            "projectId": "1",
            "sweepName": None,
            "config": json.dumps({name: {"value": value} for name, value in run.config.items()}),
        }


@contextlib.contextmanager
def serve(kind=WandbMock):
    mock = kind()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers.get("Content-Encoding") == "gzip":
                body = gzip.decompress(body)
            status, content = mock.receive(self.path, body)
            reply = json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_PUT = do_POST

        def handle(self):
            # A client that is killed in mid-request is no fault of the server's.
            with contextlib.suppress(ConnectionError):
                super().handle()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        mock.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True)
        thread.start()
        try:
            yield mock
        finally:
            server.shutdown()
            thread.join()
