"""A stand-in for the W&B server, on loopback, with what the real client and agent ask of it."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import yaml

KEY = "5ec2e7" + "0123456789abcdef" * 2 + "00"
PROJECT = {"id": "p", "name": "shoal", "entity": {"id": "e", "name": "team"}}


class Server(ThreadingHTTPServer):
    """Set `outage` to "silent" or "error" to stop answering, or to answer 503."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(
            lambda: SimpleNamespace(fields={}, config={}, files=defaultdict(dict), exit_code=None)
        )
        self.sweep = None
        self.suggestions = []  # the parameters of each run that an agent is to start
        self.outage = None
        self.stop = False  # the button on a run's page
        self.elsewhere = []  # requests for any other host, which come here as their proxy
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def environment(self, home):
        return {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": KEY,
            "WANDB_ERROR_REPORTING": "false",
            # These two probe the machine, and a cloud's metadata service with it.
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_MACHINE_INFO": "true",
            "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.1",
            "HOME": home,
            **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], self.url),
            **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1"),
        }

    def history(self, run_id):
        lines = self.runs[run_id].files["wandb-history.jsonl"]
        return [json.loads(lines[number]) for number in sorted(lines)]

    def server_close(self):
        self.closed.set()
        self.shutdown()
        super().server_close()

    def handle_error(self, request, client_address):
        """Clients are killed in the middle of requests."""

    def stream(self, run_id, body):
        run = self.runs[run_id]
        for name, chunk in body.get("files", {}).items():
            run.files[name].update(enumerate(chunk["content"], chunk["offset"]))
        if body.get("complete"):
            run.exit_code = body["exitcode"]
        return {"exitcode": None, "limits": {}, "stopped": self.stop}

    def graphql(self, query, variables):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        if operation == "UpsertBucket":
            return {"upsertBucket": {"bucket": self._upsert(variables), "inserted": True}}
        if operation == "RunResumeStatus":
            return {"model": PROJECT | {"bucket": self._resume_status(variables["name"])}}
        if operation == "RunStoppedStatus":
            return {"project": {"run": {"stopped": self.stop}}}
        if operation == "CreateRunFiles":
            files = [{"name": n, "uploadUrl": f"{self.url}/upload"} for n in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if operation == "UpsertSweep":
            self.sweep = variables["config"]
            sweep = {"name": "abc", "project": PROJECT}
            return {"upsertSweep": {"sweep": sweep, "configValidationWarnings": []}}
        if operation == "SweepWithRuns":
            return {"project": {"sweep": {"config": self.sweep, "runs": {"edges": []}}}}
        if operation == "CreateAgent":
            return {"createAgent": {"agent": {"id": "agent"}}}
        if operation == "Heartbeat":
            idle = not json.loads(variables["runState"])
            return {"agentHeartbeat": {"commands": json.dumps([self._command()] if idle else [])}}
        viewer = {"id": "u", "entity": "team", "username": "user", "name": "user", "flags": "{}"}
        return {"viewer": viewer | {"teams": {"edges": []}}, "serverInfo": {"features": []}}

    def _upsert(self, variables):
        name = variables.get("name") or variables["id"]
        run = self.runs[name]
        run.fields |= {key: value for key, value in variables.items() if value is not None}
        config = json.loads(variables.get("config") or "{}")
        run.config |= {key: entry["value"] for key, entry in config.items()}
        return {"id": name, "name": name, "displayName": name, "project": PROJECT}

    def _resume_status(self, name):
        if name not in self.runs:
            return None
        history = self.history(name)
        return {
            "id": name,
            "name": name,
            "config": self.runs[name].fields["config"],
            "summaryMetrics": json.dumps(history[-1] if history else {}),
            "historyLineCount": len(history),
            "historyTail": json.dumps([json.dumps(row) for row in history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
        }

    def _command(self):
        if not self.suggestions:
            return {"type": "exit"}
        run_id = f"run{len(self.suggestions)}"
        arguments = {key: {"value": value} for key, value in self.suggestions.pop(0).items()}
        program = yaml.safe_load(self.sweep)["program"]
        return {"type": "run", "run_id": run_id, "program": program, "args": arguments}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith("/"):
            server.elsewhere.append(self.path)
            return self.send_error(403)
        if server.outage == "silent":
            return server.closed.wait()
        if server.outage:
            return self.send_error(503)
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        answer = {}
        if self.path == "/graphql":
            request = json.loads(body)
            answer = {"data": server.graphql(request["query"], request.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            answer = server.stream(self.path.split("/")[-2], json.loads(body))
        text = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(text))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST = do_PUT = do_CONNECT = respond

    def log_message(self, *_):
        pass
