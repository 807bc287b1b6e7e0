import { createHash } from "node:crypto";
import type { IncomingMessage, ServerResponse } from "node:http";
import { listenOnLoopback } from "../../support/loopback.js";

export const REPO = "acme/tiny";

type Files = Record<string, string | Buffer>;
/** Returns true once it has taken the request over. */
type Interceptor = (request: IncomingMessage, response: ServerResponse) => boolean | undefined;

export function sha256(content: string | Buffer) {
  return createHash("sha256").update(content).digest("hex");
}

function treeEntry([path, content]: [string, string | Buffer]) {
  const size = Buffer.byteLength(content);
  const oid = createHash("sha1").update(`blob ${size}\0`).update(content).digest("hex");
  return {
    type: "file",
    path,
    size,
    oid,
    ...(path.endsWith(".safetensors") && { lfs: { oid: sha256(content), size } }),
  };
}

export function refuse(response: ServerResponse, status: number, code = "") {
  response.writeHead(status, { "x-error-code": code }).end();
  return true;
}

/** The hub's three routes for one repository. As on the real one, weights redirect to a second host. */
export async function startMockHub(files: Files) {
  const commits = new Map<string, Files>();
  const branches = new Map<string, string>();
  const hub = {
    requests: [] as { host: "hub" | "storage"; url: string; range?: string; authorization?: string }[],
    intercept: (() => false) as Interceptor,
    push(branch: string, content: Files) {
      const commit = createHash("sha1").update(String(commits.size)).digest("hex");
      commits.set(commit, content);
      branches.set(branch, commit);
      return commit;
    },
    /** The requests that were answered with a file's bytes. */
    transfers: (name = "") =>
      hub.requests.filter(
        ({ host, url }) =>
          url.includes("/resolve/") && url.endsWith(name) && (host === "storage") === url.endsWith(".safetensors"),
      ),
  };

  const handler = (host: "hub" | "storage") => (request: IncomingMessage, response: ServerResponse) => {
    const { range, authorization } = request.headers;
    const url = decodeURIComponent(request.url?.split("?")[0] ?? "");
    hub.requests.push({ host, url, range, authorization });
    if (host === "hub" && url.endsWith(".safetensors"))
      return response.writeHead(302, { location: storage.url + request.url }).end();
    if (hub.intercept(request, response)) return;
    const [, route, rest] = url.match(`/${REPO}/(revision|tree|resolve)/(.*)`) ?? [];
    if (!route) return refuse(response, 401, "RepoNotFound");
    const commit = route === "revision" ? (branches.get(rest) ?? "") : rest.slice(0, 40);
    const content = commits.get(commit);
    if (!content) return refuse(response, 404, "RevisionNotFound");
    if (route === "revision") return response.end(JSON.stringify({ sha: commit }));
    if (route === "tree") return response.end(JSON.stringify(Object.entries(content).map(treeEntry)));
    response
      .writeHead(range ? 206 : 200)
      .end(Buffer.from(content[rest.slice(41)]).subarray(Number(range?.match(/\d+/) ?? 0)));
  };
  const storage = await listenOnLoopback(handler("storage"));
  const front = await listenOnLoopback(handler("hub"));
  return Object.assign(hub, front, { commit: hub.push("main", files) });
}
