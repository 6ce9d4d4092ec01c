"""Rewrite GSM8K's solutions by rule in the Markdown and LaTeX style of chat models."""

import re

_CALCULATOR_ANNOTATION = re.compile(r"<<[^>]*>>")
_NUMBER = r"\$?\d+(?:[.,]\d+)*"
_EQUATION = re.compile(rf"{_NUMBER}(?: *[-+*/x] *{_NUMBER})+ *= *{_NUMBER}")


def restyle_solution(text):
    r"""Return `text` with the same numbers and reasoning, and no calculator annotations.

    Examples:
        >>> print(restyle_solution("She has 2*3=<<2*3=6>>6 pens\nA: 6"))
        Let's solve this step by step.
        <BLANKLINE>
        1. She has \( 2 \times 3 = 6 \) pens.
        <BLANKLINE>
        Therefore, the final answer is \( \boxed{6} \).
    """
    steps, _, answer = text.partition("\nA: ")
    paragraphs = ["Let's solve this step by step."]
    for number, line in enumerate(steps.split("\n"), 1):
        line = _EQUATION.sub(_format_latex, _CALCULATOR_ANNOTATION.sub("", line))
        paragraphs.append(f"{number}. {line.rstrip('. ')}.")
    if answer:
        paragraphs.append(rf"Therefore, the final answer is \( \boxed{{{answer}}} \).")
    return "\n\n".join(paragraphs)


def restyle_steps(text, first_error):
    r"""Restyle a solution of MR-GSM8K, and return it with the new line of `first_error`.

    Examples:
        >>> text, line = restyle_steps("So 2*3=7\n#### 7\nThe answer is: 7", 0)
        >>> text.split("\n")[line]
        '1. So \\( 2 \\times 3 = 7 \\).'
    """
    steps, _, answer = text.partition("\n#### ")
    restyled = restyle_solution(f"{steps}\nA: " + answer.split("\n")[0])
    return restyled, min(2 * first_error + 2, restyled.count("\n"))


def _format_latex(equation):
    spaced = re.sub(r" *([-+*/x=]) *", r" \1 ", equation[0].replace("$", ""))
    spaced = re.sub(r"[*x]", r"\\times", spaced).replace("/", r"\div")
    return rf"\( {spaced} \)"
