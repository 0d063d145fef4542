"""What the cases about updates and reverts share."""


async def deploy_both(world):
    """The numbers of the old and the new code. The old is deployed last, so new agents start on it."""
    new = await world.deploy("state_next.py")
    return await world.deploy("state"), new


async def call(world, agent_type, method, *arguments, key):
    """A call that takes effect once, wherever the host crashes."""
    return await world.retry_across_crashes(lambda: getattr(world.agent(agent_type), method).with_key(key)(*arguments))


async def update(world, agent_type, to, mode):
    return await world.retry_across_crashes(lambda: world.admin.update(world.id(agent_type), to, mode))


async def get_agent(world, agent_type):
    return await world.retry_across_crashes(lambda: world.admin.get(world.id(agent_type)))
