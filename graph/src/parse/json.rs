//! JSON as people write it, with the line of every value.

use crate::limits;
use superopt_ir::error::{Result, fail, quoted};
use superopt_ir::scalar::Scalar;
use superopt_ir::text::decode;

pub(crate) struct Json {
    pub line: u32,
    pub data: Data,
}

pub(crate) enum Data {
    Null,
    Scalar(Scalar),
    Text(String),
    List(Vec<Json>),
    Object(Vec<(String, Json)>),
}

/// The one value in a file of UTF-8 or UTF-16.
pub(crate) fn read(bytes: &[u8]) -> Result<Json> {
    if bytes.len() > limits::FILE_BYTES {
        fail!(Limit, "a graph file may have at most {} MiB", limits::FILE_BYTES >> 20);
    }
    let text = decode(bytes)?.replace("\r\n", "\n").replace('\r', "\n");
    let mut reader = Reader { rest: &text, line: 1, values: 0 };
    reader.document().map_err(|error| error.at(reader.line))
}

/// The number that a word spells.
pub(crate) fn number(word: &str) -> Option<Scalar> {
    word.parse().map(Scalar::Int).or_else(|_| word.parse().map(Scalar::real)).ok()
}

struct Reader<'a> {
    rest: &'a str,
    line: u32,
    values: usize,
}

impl<'a> Reader<'a> {
    fn document(&mut self) -> Result<Json> {
        self.skip_blanks()?;
        if self.rest.is_empty() {
            fail!(Syntax, "the file is empty");
        }
        let value = self.value(0)?;
        self.skip_blanks()?;
        if self.rest.is_empty() { Ok(value) } else { self.unexpected("the end of the file") }
    }

    fn advance(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.line += taken.bytes().filter(|&byte| byte == b'\n').count() as u32;
        self.rest = rest;
        taken
    }

    fn span(&self, belongs: impl Fn(char) -> bool) -> usize {
        self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len())
    }

    fn word(&self) -> &'a str {
        &self.rest[..self.span(|c| c.is_alphanumeric() || "+-._".contains(c))]
    }

    fn skip_blanks(&mut self) -> Result<()> {
        loop {
            // Editors leave byte-order marks, zero-width spaces and end-of-file marks, none of which shows.
            self.advance(self.span(|c| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\u{1a}')));
            if ["//", "#", "```"].iter().any(|opening| self.rest.starts_with(opening)) {
                self.advance(self.span(|c| c != '\n'));
            } else if let Some(comment) = self.rest.strip_prefix("/*") {
                let Some(length) = comment.find("*/") else { fail!(Syntax, "this comment is never closed") };
                self.advance(length + 4);
            } else {
                return Ok(());
            }
        }
    }

    fn eat(&mut self, mark: char) -> Result<bool> {
        self.skip_blanks()?;
        Ok(self.rest.strip_prefix(mark).map(|rest| self.rest = rest).is_some())
    }

    fn unexpected<T>(&self, wanted: &str) -> Result<T> {
        match self.rest.chars().next() {
            None => fail!(Syntax, "expected {wanted}, but the file ends"),
            Some(quote @ ('“' | '”' | '‘' | '’')) => {
                fail!(Syntax, "found the curly quote {quote}; write \" instead")
            }
            Some(mark) if self.word().is_empty() => fail!(Syntax, "expected {wanted}, found {mark:?}"),
            Some(_) => fail!(Syntax, "expected {wanted}, found {}", quoted(self.word())),
        }
    }

    fn value(&mut self, depth: usize) -> Result<Json> {
        self.values += 1;
        if depth > limits::NESTING {
            fail!(Limit, "lists and objects may be nested at most {} deep", limits::NESTING);
        }
        if self.values > limits::FILE_VALUES {
            fail!(Limit, "a graph file may hold at most {} values", limits::FILE_VALUES);
        }
        self.skip_blanks()?;
        let line = self.line;
        let data = if self.eat('[')? {
            Data::List(self.items(']', |reader| reader.value(depth + 1))?)
        } else if self.eat('{')? {
            Data::Object(self.items('}', |reader| reader.member(depth + 1))?)
        } else if let Some(text) = self.text()? {
            Data::Text(text)
        } else {
            self.bare()?
        };
        Ok(Json { line, data })
    }

    fn items<T>(&mut self, close: char, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let (opened, mut items) = (self.line, Vec::new());
        while !self.eat(close)? {
            items.push(item(self)?);
            if !self.eat(',')? && !self.rest.starts_with(close) {
                return self.unexpected(&format!("',' or the {close:?} that closes line {opened}"));
            }
        }
        Ok(items)
    }

    fn member(&mut self, depth: usize) -> Result<(String, Json)> {
        let key = match self.text()? {
            Some(key) => key,
            None if self.word().is_empty() => return self.unexpected("a key in quotes"),
            None => self.advance(self.word().len()).to_owned(),
        };
        if !self.eat(':')? {
            return self.unexpected(&format!("':' after the key {}", quoted(&key)));
        }
        Ok((key, self.value(depth)?))
    }

    /// A number or keyword, in JSON's spelling or Python's.
    fn bare(&mut self) -> Result<Data> {
        let data = match self.word() {
            "null" | "None" => Data::Null,
            "true" | "True" | "TRUE" => Data::Scalar(Scalar::Bool(true)),
            "false" | "False" | "FALSE" => Data::Scalar(Scalar::Bool(false)),
            word => match number(word) {
                Some(number) => Data::Scalar(number),
                None => return self.unexpected("a number, a list, an object or text in quotes"),
            },
        };
        self.advance(self.word().len());
        Ok(data)
    }

    /// The string that starts here, if one does.
    fn text(&mut self) -> Result<Option<String>> {
        let Some(quote @ ('"' | '\'')) = self.rest.chars().next() else { return Ok(None) };
        self.advance(1);
        let mut text = String::new();
        loop {
            text += self.advance(self.span(|c| c != quote && c != '\\' && c != '\n'));
            match self.rest.chars().next() {
                Some('\\') => text.push(self.escape()?),
                Some(end) if end == quote => break,
                _ => fail!(Syntax, "the text {} has no closing quote", quoted(&text)),
            }
        }
        self.advance(1);
        Ok(Some(text))
    }

    fn escape(&mut self) -> Result<char> {
        let plain = match self.rest[1..].chars().next() {
            Some('n') => '\n',
            Some('t') => '\t',
            Some('r') => '\r',
            Some('b') => '\u{8}',
            Some('f') => '\u{c}',
            Some(itself @ ('"' | '\'' | '\\' | '/')) => itself,
            _ => {
                let unit = |at: usize| u16::from_str_radix(self.rest.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
                let Some(Ok(decoded)) = char::decode_utf16([0, 6].into_iter().map_while(unit)).next() else {
                    fail!(Syntax, "this text has an invalid escape; write a backslash as \\\\");
                };
                self.advance(6 * decoded.len_utf16());
                return Ok(decoded);
            }
        };
        self.advance(2);
        Ok(plain)
    }
}
