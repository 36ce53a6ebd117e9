//! Text files in UTF-8 or UTF-16, as editors save them.

use crate::error::{Error, ErrorKind, Result, fail};

pub fn decode(bytes: &[u8]) -> Result<String> {
    let invalid = |valid: &[u8], cause: &str| {
        Error::new(ErrorKind::Syntax, cause).at(1 + valid.iter().filter(|&&byte| byte == b'\n').count() as u32)
    };
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, ..] => fail!(Syntax, "the file is neither UTF-8 nor UTF-16; save it as UTF-8"),
        [0xff, 0xfe, ..] | [1..=127, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=127, ..] => u16::from_be_bytes,
        _ => {
            let cause = "the file is neither UTF-8 nor UTF-16; save it as UTF-8";
            return str::from_utf8(bytes).map(str::to_owned).map_err(|e| invalid(&bytes[..e.valid_up_to()], cause));
        }
    };
    let (pairs, odd) = bytes.as_chunks::<2>();
    let mut text = String::new();
    for decoded in char::decode_utf16(pairs.iter().map(|&pair| unit(pair))) {
        text.push(decoded.map_err(|_| invalid(text.as_bytes(), "the file is not valid UTF-16"))?);
    }
    if odd.is_empty() { Ok(text) } else { Err(invalid(text.as_bytes(), "the file ends in half a UTF-16 character")) }
}
