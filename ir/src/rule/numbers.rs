//! The numbers of a rule that have more digits than an `f64` keeps.

/// A number that needs more zeros than this is not written out.
const MOST_ZEROS: i64 = 2000;

/// Whether the number is the shortest decimal of the `f64` that it rounds to.
pub(super) fn is_kept(number: &str, value: f64) -> bool {
    plain(number) == plain(&value.to_string())
}

/// A number without a sign as `DIGITS.DIGITS`, with no zero to spare.
pub(super) fn plain(number: &str) -> Option<String> {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = format!("{whole}{fraction}");
    if digits.bytes().all(|digit| digit == b'0') {
        return Some("0.0".into());
    }
    let shift = exponent.parse().ok().filter(|shift| (-MOST_ZEROS..=MOST_ZEROS).contains(shift))?;
    let zeros = "0".repeat(i64::unsigned_abs(shift) as usize);
    let padded = format!("{zeros}{digits}{zeros}");
    let (whole, fraction) = padded.split_at(((zeros.len() + whole.len()) as i64 + shift) as usize);
    Some(format!("{:0>1}.{:0>1}", whole.trim_start_matches('0'), fraction.trim_end_matches('0')))
}
