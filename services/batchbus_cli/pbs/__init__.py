"""The PBS commands. They import little, as users run them in loops: no asyncio, nats-py or msgspec."""
