"""The Compose deployment, with its three NATS servers: what more routers cost on one machine."""

from statistics import median

from tests.benchmarks.figures import Row
from tests.deploy.deployment import PYTHON, SCALE, Deployment
from tests.deploy.images import docker, why_not

SUBMITS = """
import asyncio, time
from batchbus import Client, JobRequest

async def main():
    async with Client("credential.json") as client:
        async def submitter(left):
            for _ in left:
                await client.submit(JobRequest(command=["/bin/true"], hold=True))

        for count in (1000, 6000):  # The first warms routers that have just started.
            left, started = iter(range(count)), time.perf_counter()
            await asyncio.gather(*(submitter(left) for _ in range(64)))
        print(count / (time.perf_counter() - started))

asyncio.run(main())
"""


def measure():
    if reason := why_not():
        yield Row("routers under Compose", None, "", against=reason)
        return
    with Deployment() as deployment:
        deployment.start()
        deployment.scale()
        deployment.give_credential("carol")
        extra = deployment.containers("router")[1:]

        def rate(action):
            docker(action, *extra)
            deployment.await_replicas(SCALE if action == "start" else {})
            return float(deployment.run(PYTHON, "-c", SUBMITS, user="carol"))

        one, three = map(median, zip(*((rate("stop"), rate("start")) for _ in range(7)), strict=True))
    yield Row("single submits under Compose, 64 in flight, one router", one, "a second")
    yield Row("  three routers", three, "a second", three / one, "one")
