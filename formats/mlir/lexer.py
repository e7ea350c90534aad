"""xDSL's lexer, made safe for truncated and pasted text."""

import re

from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Span, Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind, StringLiteral

# Possessive, because xDSL's pattern takes exponential time on a string that never ends.
STRING = r'"(?:[^"\\\n]++|\\.)*+"'
COMMENT = r"//[^\n]*+"
_STRING = re.compile(STRING)


class TextLexer(MLIRLexer):
    # Web pages indent with no-break spaces, and joined files have byte-order marks inside.
    _whitespace_regex = re.compile(rf"(?:{COMMENT}|[\s\u200b\ufeff]++)*+")

    def _lex_string_literal(self, start_pos: int) -> MLIRToken:
        """Any UTF-8 is a string. To xDSL, escapes beyond ASCII make it bytes."""
        if (match := _STRING.match(self.input.content, start_pos)) is None:
            raise ParseError(Span(start_pos, self.pos, self.input), "the string is never closed")
        self.pos = match.end()
        literal = StringLiteral(start_pos, self.pos, self.input)
        try:
            literal.bytes_contents.decode()
        except UnicodeError:
            return Token(MLIRTokenKind.BYTES_LIT, literal)
        return Token(MLIRTokenKind.STRING_LIT, literal)
