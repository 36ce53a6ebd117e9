//! Writes small ONNX models, straight in the wire format so that the importer's field numbers are tested too.

/// An encoded message, to which fields are added by number.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    pub fn int(self, field: u64, value: i64) -> Self {
        self.varint(field << 3).varint(value as u64)
    }

    pub fn bytes(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(value.as_ref().len() as u64);
        message.0.extend(value.as_ref());
        message
    }

    pub fn each<T: AsRef<[u8]>>(self, field: u64, values: impl IntoIterator<Item = T>) -> Self {
        values.into_iter().fold(self, |message, value| message.bytes(field, value))
    }

    pub fn ints(self, field: u64, values: &[i64]) -> Self {
        values.iter().fold(self, |message, &value| message.int(field, value))
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub const FLOAT: i64 = 1;
pub const INT64: i64 = 7;

fn new() -> Message {
    Message::default()
}

/// A tensor without its elements.
pub fn tensor(name: &str, dtype: i64, shape: &[i64]) -> Message {
    new().ints(1, shape).int(2, dtype).bytes(8, name)
}

pub fn floats(name: &str, shape: &[i64], values: &[f32]) -> Message {
    tensor(name, FLOAT, shape).bytes(9, values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
}

pub fn longs(name: &str, values: &[i64]) -> Message {
    tensor(name, INT64, &[values.len() as i64]).ints(7, values)
}

/// `shape` is sizes and names with spaces between them.
pub fn input(name: &str, dtype: i64, shape: &str) -> Message {
    let extent = |word: &str| word.parse().map_or(new().bytes(2, word), |size| new().int(1, size));
    let shape = new().each(1, shape.split_whitespace().map(extent));
    new().bytes(1, name).bytes(2, new().bytes(1, new().int(1, dtype).bytes(2, shape)))
}

/// A node from words such as `y = Softmax x axis=1`. A list has commas, and a reference starts with `@`.
pub fn node(text: &str) -> Message {
    let (outputs, call) = text.split_once(" = ").expect("a node has outputs");
    let mut words = call.split(' ');
    let name = words.next().unwrap_or_default();
    let (domain, op) = name.rsplit_once('.').unwrap_or(("", name));
    let start = new().each(2, outputs.split(' ')).bytes(4, op).bytes(7, domain);
    words.fold(start, |node, word| match word.split_once('=') {
        Some((name, value)) => node.bytes(5, attribute(name, value)),
        None => node.bytes(1, word),
    })
}

fn attribute(name: &str, value: &str) -> Message {
    let named = new().bytes(1, name);
    if let Ok(int) = value.parse() {
        named.int(20, 2).int(3, int)
    } else if let Ok(float) = value.parse::<f32>() {
        Message([&named.int(20, 1).varint(2 << 3 | 5).0[..], &float.to_le_bytes()].concat())
    } else if value.contains(',') {
        named.int(20, 7).ints(8, &value.split(',').filter_map(|int| int.parse().ok()).collect::<Vec<_>>())
    } else if let Some(reference) = value.strip_prefix('@') {
        named.bytes(21, reference)
    } else {
        named.int(20, 3).bytes(4, value)
    }
}

/// A graph whose output is `y`.
pub fn graph(inputs: &[Message], initializers: &[Message], nodes: &[&str]) -> Message {
    new()
        .each(1, nodes.iter().map(|text| node(text)))
        .each(5, initializers)
        .each(11, inputs)
        .bytes(12, new().bytes(1, "y"))
}

pub fn model(opset: i64, graph: Message) -> Message {
    new().int(1, 8).bytes(7, graph).bytes(8, new().int(2, opset))
}
