//! A JSON value as a flat table in which each distinct array or object stands once.
//!
//! Thread programs repeat themselves, and nest deeper than readers of JSON go. Inside an entry, `[n]` stands for the
//! earlier entry `n`. The last entry is the whole value.

use serde_json::Value;
use std::collections::HashMap;

/// Limits on what a table may stand for, far above any plan's and below what exhausts a stack or memory.
const MOST_DEPTH: usize = 2000;
const MOST_VALUES: usize = 1 << 26;

fn children(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(all) => all.iter_mut().collect(),
        Value::Object(all) => all.values_mut().collect(),
        _ => Vec::new(),
    }
}

/// For an array or an object.
pub(crate) fn flattened(mut value: Value) -> String {
    fn add(value: &mut Value, numbers: &mut HashMap<String, usize>) {
        if value.is_array() || value.is_object() {
            children(value).into_iter().for_each(|child| add(child, numbers));
            let next = numbers.len();
            *value = Value::from_iter([*numbers.entry(value.to_string()).or_insert(next)]);
        }
    }
    let mut numbers = HashMap::new();
    add(&mut value, &mut numbers);
    let mut entries = Vec::from_iter(numbers);
    entries.sort_unstable_by_key(|(_, number)| *number);
    format!("[{}]", Vec::from_iter(entries.into_iter().map(|(text, _)| text)).join(","))
}

fn reference(value: &Value) -> Option<usize> {
    value.as_array()?.first()?.as_u64()?.try_into().ok()
}

pub(crate) fn expanded(text: &str) -> Result<Value, String> {
    fn expand(entries: &[Value], at: usize) -> Value {
        let mut value = entries[at].clone();
        for child in children(&mut value) {
            reference(child).into_iter().for_each(|own| *child = expand(entries, own));
        }
        value
    }
    let mut entries: Vec<Value> = serde_json::from_str(text).map_err(|cause| cause.to_string())?;
    let mut sizes: Vec<(usize, usize)> = Vec::new();
    for entry in &mut entries {
        let (mut depth, mut values) = (1, 1);
        for child in children(entry) {
            let is_plain = !child.is_array() && !child.is_object();
            let own = if is_plain { Some(&(0, 1)) } else { reference(child).and_then(|own| sizes.get(own)) };
            let own = own.ok_or("an entry names no earlier one")?;
            (depth, values) = (depth.max(own.0 + 1), values + own.1);
        }
        if depth > MOST_DEPTH || values > MOST_VALUES {
            return Err("the table stands for too much".into());
        }
        sizes.push((depth, values));
    }
    Ok(expand(&entries, entries.len().checked_sub(1).ok_or("the table is empty")?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_deep_value_comes_back_and_a_bomb_does_not() {
        let deep = (0..300).fold(json!([1, [], "a"]), |inner, at| json!({"at": at, "in": [inner, [0], [0]]}));
        assert_eq!(expanded(&flattened(deep.clone())), Ok(deep));
        let doubling = Value::from_iter([json!([])].into_iter().chain((0..40).map(|at| json!([[at], [at]]))));
        for broken in [doubling, json!([[[0]]]), json!([]), json!([[{}]])] {
            assert!(expanded(&broken.to_string()).is_err(), "{broken}");
        }
    }
}
