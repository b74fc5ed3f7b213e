//! A buffered window on a file's decompressed and decoded text, which tracks line numbers and can resume at a position.

use std::cell::Cell;
use std::collections::HashSet;
use std::io::{self, Read};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use paceline_engine::{Error, Result};
use paceline_job::Problem;
use serde::{Deserialize, Serialize};

use crate::input::Input;

/// Compressed or non-UTF-8 text is decoded from the start on resume, which must be possible within one invocation.
const MAX_DECODED_BYTES: u64 = 4 << 30;
const READ_SIZE: usize = 128 << 10;
/// About one GBK character in seven is also valid UTF-8, so a multi-byte encoding is ruled out only by this many
/// distinct characters.
const MIN_DISTINCT_CHARACTERS: usize = 8;

/// A position in the decoded text.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct TextPosition {
    offset: u64,
    line_ends: u64,
    after_cr: bool,
}

impl TextPosition {
    pub fn get_line_number(self) -> u64 {
        self.line_ends + 1
    }

    /// The position after `text`. A line ends in LF, CR or CRLF.
    pub fn advance_over(self, text: &[u8]) -> TextPosition {
        let after_cr = text.last().map_or(self.after_cr, |last| *last == b'\r');
        let lone_crs = memchr::memchr_iter(b'\r', text).filter(|at| text.get(at + 1) != Some(&b'\n')).count();
        // A CR at the end of the preceding text was already counted.
        let counted = usize::from(self.after_cr && text.starts_with(b"\n"));
        let line_ends = self.line_ends + (memchr::memchr_iter(b'\n', text).count() + lone_crs - counted) as u64;
        TextPosition { offset: self.offset + text.len() as u64, line_ends, after_cr }
    }
}

pub struct TextReader<'a> {
    input: &'a Input,
    reader: Box<dyn Read>,
    encoding: &'static Encoding,
    can_seek: bool,
    buffer: Vec<u8>,
    /// Where the buffer starts in the text, and how much of it has been consumed.
    base: TextPosition,
    consumed: usize,
    /// The last result of `get_position` with its offset in the buffer, so that each byte is scanned once.
    last_position: Cell<(usize, TextPosition)>,
    is_at_end: bool,
}

/// The file's bytes, and whether they were compressed.
fn open_decompressed(input: &Input) -> io::Result<(Box<dyn Read>, bool)> {
    let bytes = input.content.create_reader(0);
    Ok(match &input.content.read_at(0, 4)?[..] {
        [0x1F, 0x8B, ..] => (Box::new(flate2::read::MultiGzDecoder::new(bytes)), true),
        // The second is a skippable frame, with which pzstd starts.
        [0x28, 0xB5, 0x2F, 0xFD] | [0x50, 0x2A, 0x4D, 0x18] => (Box::new(zstd::Decoder::new(bytes)?), true),
        _ => (Box::new(bytes), false),
    })
}

fn get_configured_encoding(input: &Input) -> Result<&'static Encoding> {
    let Some(label) = &input.settings.encoding else { return Ok(UTF_8) };
    let help = "under [input], use a name such as \"windows-1252\", \"shift_jis\" or \"utf-16le\"";
    let unknown = || Problem::new(format!("there is no encoding `{label}`")).help(help).into();
    Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(unknown)
}

/// Returns an error if `encoding` names a legacy encoding and the file is UTF-8, which would decode as wrong characters.
pub fn reject_utf8_declared_as_legacy(input: &Input) -> Result<()> {
    let encoding = get_configured_encoding(input)?;
    if encoding == UTF_8 || !encoding.is_ascii_compatible() {
        return Ok(());
    }
    let to_error = |error| input.create_corrupt_error(error);
    let (mut bytes, mut buffer) = (open_decompressed(input).map_err(to_error)?.0.take(MAX_DECODED_BYTES), Vec::new());
    let (mut position, mut first_non_ascii) = (TextPosition::default(), None);
    let min_character_count = if encoding.is_single_byte() { 1 } else { MIN_DISTINCT_CHARACTERS };
    let mut characters = HashSet::new();
    while bytes.by_ref().take(READ_SIZE as u64).read_to_end(&mut buffer).map_err(to_error)? > 0 {
        let valid_length = match str::from_utf8(&buffer) {
            _ if position.offset == 0 && Encoding::for_bom(&buffer).is_some() => return Ok(()),
            Ok(text) => text.len(),
            Err(error) if error.error_len().is_none() => error.valid_up_to(),
            Err(_) => return Ok(()),
        };
        let ascii_length = Encoding::ascii_valid_up_to(&buffer[..valid_length]);
        if ascii_length < valid_length {
            first_non_ascii.get_or_insert_with(|| position.advance_over(&buffer[..ascii_length]));
            if characters.len() < min_character_count {
                let text = String::from_utf8_lossy(&buffer[ascii_length..valid_length]);
                characters.extend(text.chars().filter(|character| !character.is_ascii()));
            }
        }
        position = position.advance_over(&buffer[..valid_length]);
        buffer.drain(..valid_length);
    }
    let is_utf8 = buffer.is_empty() && characters.len() >= min_character_count;
    let Some(position) = first_non_ascii.filter(|_| is_utf8) else { return Ok(()) };
    let problem =
        Problem::new(format!("this is UTF-8 text, not {}", encoding.name())).help("remove `encoding` under [input]");
    Err(input.create_error_at(format_args!("line {}", position.get_line_number()), problem))
}

impl<'a> TextReader<'a> {
    pub fn open(input: &'a Input, at: TextPosition) -> Result<Self> {
        let damaged = |error| input.create_corrupt_error(error);
        let (mut bytes, is_compressed) = open_decompressed(input).map_err(damaged)?;
        let mut start = Vec::new();
        bytes.by_ref().take(3).read_to_end(&mut start).map_err(damaged)?;
        let (encoding, bom) = Encoding::for_bom(&start).unwrap_or((get_configured_encoding(input)?, 0));
        let can_seek = encoding == UTF_8 && !is_compressed;
        let reader: Box<dyn Read> = if can_seek {
            Box::new(input.content.create_reader(bom as u64 + at.offset))
        } else {
            let mut decoder = DecodeReaderBytesBuilder::new();
            // UTF-8 is passed through, and validated by `decode_prefix`.
            decoder.encoding(Some(encoding).filter(|encoding| *encoding != UTF_8)).bom_sniffing(false);
            let mut text = decoder.build(io::Cursor::new(start.split_off(bom)).chain(bytes));
            io::copy(&mut text.by_ref().take(at.offset), &mut io::sink()).map_err(damaged)?;
            Box::new(text)
        };
        Ok(Self {
            input,
            reader,
            encoding,
            can_seek,
            buffer: Vec::new(),
            base: at,
            consumed: 0,
            last_position: Cell::new((0, at)),
            is_at_end: false,
        })
    }

    /// The text that has been read and not consumed.
    pub fn get_window(&self) -> &[u8] {
        &self.buffer[self.consumed..]
    }

    /// Whether the window reaches the end of the text.
    pub fn is_at_end(&self) -> bool {
        self.is_at_end
    }

    pub fn consume(&mut self, length: usize) {
        self.consumed += length;
    }

    /// Where the window starts.
    pub fn get_position(&self) -> TextPosition {
        let (offset, position) = self.last_position.get();
        let position = position.advance_over(&self.buffer[offset..self.consumed]);
        self.last_position.set((self.consumed, position));
        position
    }

    /// Reads more input. The window at least doubles, so that reparsing a long row takes linear time overall.
    pub fn fill_buffer(&mut self) -> Result<()> {
        self.base = self.get_position();
        self.last_position.set((0, self.base));
        self.buffer.drain(..std::mem::take(&mut self.consumed));
        let length = self.buffer.len().max(READ_SIZE);
        self.buffer.reserve(length);
        let read = self.reader.by_ref().take(length as u64).read_to_end(&mut self.buffer);
        self.is_at_end = read.map_err(|error| self.input.create_corrupt_error(error))? < length;
        if !self.can_seek && self.base.offset + self.buffer.len() as u64 > MAX_DECODED_BYTES {
            let limit = MAX_DECODED_BYTES >> 30;
            let message = format!("holds more than {limit} GiB of text, the limit if it is compressed or not UTF-8");
            return Err(self
                .input
                .create_error(message, "split it, or store it as uncompressed UTF-8, which has no limit"));
        }
        Ok(())
    }

    /// The next `length` bytes, or all that are left.
    pub fn peek(&mut self, length: usize) -> Result<&[u8]> {
        while self.get_window().len() < length && !self.is_at_end {
            self.fill_buffer()?;
        }
        Ok(&self.get_window()[..length.min(self.get_window().len())])
    }

    /// Consumes bytes while `skip` holds, and returns the one after them.
    pub fn skip_while(&mut self, skip: impl Fn(u8) -> bool) -> Result<Option<u8>> {
        loop {
            self.consume(self.get_window().iter().take_while(|byte| skip(**byte)).count());
            if !self.get_window().is_empty() || self.is_at_end {
                return Ok(self.get_window().first().copied());
            }
            self.fill_buffer()?;
        }
    }

    /// The first `length` bytes of the window, or an error if they are invalid in the file's encoding.
    pub fn decode_prefix(&self, length: usize) -> Result<&str> {
        let error_offset = match simdutf8::compat::from_utf8(&self.get_window()[..length]) {
            Ok(text) if self.encoding == UTF_8 => return Ok(text),
            Ok(text) => match text.find(char::REPLACEMENT_CHARACTER) {
                Some(at) => at,
                None => return Ok(text),
            },
            Err(error) => error.valid_up_to(),
        };
        let help = "save it as UTF-8, or name its encoding: encoding = \"windows-1252\" under [input], \
                    or --encoding windows-1252 for `paceline init`";
        Err(self
            .create_error(error_offset, Problem::new(format!("this is not {} text", self.encoding.name())).help(help)))
    }

    /// Refuses the file, naming the line that is `ahead` bytes into the window.
    pub fn create_error(&self, ahead: usize, problem: Problem) -> Error {
        self.input.create_error_at(
            format_args!("line {}", self.get_position().advance_over(&self.get_window()[..ahead]).get_line_number()),
            problem,
        )
    }
}

impl Read for TextReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let length = self.peek(out.len()).map_err(io::Error::other)?.read(out)?;
        self.consume(length);
        Ok(length)
    }
}
