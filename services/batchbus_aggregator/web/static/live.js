// The stream of server-sent events. It is read with fetch, as EventSource tells neither a refusal nor a silence.

const SILENCE_MS = 8000;
const RETRY_MS = [250, 500, 1000, 2000, 4000];

// Gives a function that stops it.
export function follow(search, onEvent, onLost) {
  const stopped = new AbortController();
  (async () => {
    let failures = 0;
    while (!stopped.signal.aborted) {
      const refusal = await read(search, stopped.signal, (name, data) => {
        failures = 0;
        onEvent(name, data);
      }).catch(() => "");
      if (stopped.signal.aborted) return;
      onLost(refusal);
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS[failures++] ?? RETRY_MS.at(-1)));
    }
  })();
  return () => stopped.abort();
}

async function read(search, stopped, onEvent) {
  const silent = new AbortController();
  let timer = setTimeout(() => silent.abort(), SILENCE_MS);
  try {
    const response = await fetch(`live${search}`, { signal: AbortSignal.any([stopped, silent.signal]) });
    if (!response.ok) return response.status < 500 ? await response.text() : "";
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ; ) {
      const { value, done } = await reader.read();
      if (done || stopped.aborted) return "";
      clearTimeout(timer);
      timer = setTimeout(() => silent.abort(), SILENCE_MS);
      const events = (rest + value).split("\n\n");
      rest = events.pop();
      for (const [name, data] of events.map((event) => event.split("\n"))) {
        onEvent(name.slice("event: ".length), JSON.parse(data.slice("data: ".length)));
      }
    }
  } finally {
    clearTimeout(timer);
  }
}
