"""Load the HTML templates of a package."""

import jinja2


def create_template_environment(package: str) -> jinja2.Environment:
    """Return an environment that escapes every value, and raises on an undefined name."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
