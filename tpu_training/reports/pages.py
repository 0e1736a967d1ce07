"""HTML from the templates. Everything that is not already `Html` is escaped."""

import base64
import functools
from typing import Any

import jinja2
from markupsafe import Markup

from tfrecords_tools.common.output_files import FileKind


class Html(Markup):
    """Shows itself in a notebook."""

    def _repr_html_(self) -> str:
        return str(self)


@functools.cache
def _get_jinja_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__, ".")
    return jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )


def render_macro(macro: str, **values: Any) -> Html:
    return Html(getattr(_get_jinja_environment().get_template("templates.html").module, macro)(**values))


def render_page(template: str, **values: Any) -> str:
    return _get_jinja_environment().get_template(template).render(**values)


def make_page_file_kind(title: str) -> FileKind:
    """Our pages whose title starts with this word."""
    signs = ("<!doctype html>", f"<title>{title}: ", ".tt {")
    return FileKind(title.lower(), lambda start: all(sign in start for sign in signs))


def encode_data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
