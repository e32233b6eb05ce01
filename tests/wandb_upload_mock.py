"""The loopback W&B server, with what the real client needs to write runs, tables and views as well."""

import json
import threading

from wandb_mock import ENTITY, MockRun, WandbMock


class UploadMock(WandbMock):
    def __init__(self):
        super().__init__()
        self.summaries, self.files, self.views, self.exit_codes = {}, {}, [], {}
        self.bodies = []
        self.refuse_rows = False
        self.deleted = {}
        """For each deleted run's id, the HTTP status with which it is refused."""
        self.answering = threading.Event()
        """Clear it, and every request hangs."""
        self.answering.set()

    def receive(self, path, body):
        self.answering.wait()
        self.bodies.append(body)
        if path.startswith("/upload/"):
            self.files[path.removeprefix("/upload/")] = body
            return 200, {}
        if path.endswith("/file_stream"):
            if self.refuse_rows:
                return 403, {"error": "permission denied"}
            self._stream(path.split("/")[-2], json.loads(body))
            return 200, {}
        for name, status in self.deleted.items():
            if b"mutation UpsertBucket" in body and json.loads(body)["variables"]["name"] == name:
                message = f"run {name} was previously created and deleted; try a new run id"
                return status, {"errors": [{"message": message}]}
        return super().receive(path, body)

    def _stream(self, name, request):
        files = request.get("files") or {}
        if chunk := files.get("wandb-history.jsonl"):
            # Rows are placed by offset, so a chunk that the client retries is stored once.
            self.runs[name].history[chunk["offset"] :] = map(json.loads, chunk["content"])
        if chunk := files.get("wandb-summary.json"):
            self.summaries[name] = json.loads(chunk["content"][-1])
        if request.get("complete"):
            self.exit_codes[name] = request["exitcode"]

    def answer_RunResumeStatus(self, variables):
        name, bucket = variables["name"], None
        if run := self.runs.get(name):
            bucket = {
                "id": f"storage-{name}",
                "name": name,
                "config": "{}",
                "summaryMetrics": json.dumps(self.summaries.get(name, {})),
                "historyLineCount": len(run.history),
                "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "logLineCount": 0,
                "wandbConfig": '{"t": {}}',
            }
        return {"model": {**self._project(variables["project"]), "bucket": bucket}}

    def answer_UpsertBucket(self, variables):
        name = variables["name"] or variables["id"].removeprefix("storage-")
        run = self.runs.setdefault(name, MockRun([]))
        run.display_name = variables.get("displayName") or run.display_name
        run.group = variables.get("groupName") or run.group
        run.config |= {
            key: item["value"] for key, item in json.loads(variables.get("config") or "{}").items()
        }
        bucket = {
            "id": f"storage-{name}",
            "name": name,
            "displayName": run.display_name,
            "project": self._project(variables["project"]),
            "historyLineCount": len(run.history),
        }
        return {"upsertBucket": {"bucket": bucket}}

    def answer_CreateRunFiles(self, variables):
        files = [
            {"name": name, "uploadUrl": f"{self.url}/upload/{variables['run']}/{name}"}
            for name in variables["files"]
        ]
        return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}

    def answer_ArtifactType(self, variables):
        return {"project": {"artifact": None}}

    def answer_CreateArtifact(self, variables):
        # As for contents that the server has already, so no upload follows.
        artifact = {"id": "artifact-1", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}

    def answer_RunStoppedStatus(self, variables):
        return {"project": {"run": {"stopped": False}}}

    def answer_ServerFeaturesQuery(self, variables):
        return {"serverInfo": {"features": []}}

    def answer_UpsertView2(self, variables):
        self.views.append(variables)
        return {"upsertView": {"view": {"id": "view-1", "name": variables["name"]}, "inserted": True}}

    def _project(self, name):
        return {"id": "1", "name": name, "entity": {"id": "1", "name": ENTITY}}
