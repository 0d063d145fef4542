"""An app that imports pydantic and no SDK, which would import more of pydantic's modules for it."""

from perdure_host.build.memory_image import split_memory_image
from perdure_host.build.merging.component import merge_core_modules
from perdure_host.wasm.compilation import compile_to

APP = """
from pydantic import BaseModel

from perdure import agent


class Line(BaseModel):
    sku: str


@agent
class Cart:
    def add_line(self, line: Line) -> Line:
        return line
"""


async def test_a_schema_whose_generation_imports_a_module_is_deployed(world, tmp_path):
    (path := tmp_path / "cart.py").write_text(APP)
    await world.deploy(path)
    assert await world.host.agent("Cart").add_line({"sku": "a"}) == {"sku": "a"}


async def test_a_build_with_an_extension_module_is_split_and_merged(world, tmp_path):
    """Otherwise it would still run, but with a compilation of its own and slower starts."""
    (path := tmp_path / "cart.py").write_text(APP)
    number = await world.deploy(path)
    runtime = world.host.runtime
    code, image = split_memory_image(runtime.store.read_content(runtime.catalog.get(number).record.component))
    assert image
    compile_to(tmp_path / "code", merge_core_modules(code), "winch")
