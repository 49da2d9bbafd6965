"""Texts that HTML, a spreadsheet, LaTeX, matplotlib or a terminal would act on."""

TEXTS = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=x>',
    "=1+1",
    "$x$",
    r"$\frac{$",
    r"\input{a} 50% #1 & ~^_",
    "_hidden",
    "{{ 7 * 7 }}",
    "\x1b[31mred",
    "热",
]
ALL = " ".join(TEXTS)
