"""A hook for MkDocs. The site holds only docs/, so a link to another file becomes that file's path."""

import posixpath
import re


def on_page_markdown(markdown, page, **_):
    def rewritten(link):
        path = posixpath.normpath(posixpath.join("docs", posixpath.dirname(page.file.src_uri), link[2]))
        if path.startswith("docs/"):
            return link[0]
        return f"`{path}`" if link[1].strip("`") == path else f"{link[1]} (`{path}` in the repository)"

    return re.sub(r"\[([^][]*)\]\((\.\./[^)#]*)[^)]*\)", rewritten, markdown)
