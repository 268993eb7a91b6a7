"""Starting and ending local ranks.

As an attribute, `crossrank.launch` is the public function, so reach these modules with `from crossrank.launch import`.
"""
