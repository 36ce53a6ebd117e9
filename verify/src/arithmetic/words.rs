//! Words of packed elements, followed byte by byte.

use super::value::{Byte, Id, Value, Values};
use superopt_ir::dtype::DType;
use superopt_ir::scalar::{Func, Scalar};

impl Values {
    /// Any other value in a `Word` register is one element of 32 bits.
    pub fn bytes(&self, word: Id) -> [Byte; 4] {
        match self[word] {
            Value::Word(bytes) => bytes,
            _ => [0, 1, 2, 3].map(|number| Byte { of: word, dtype: DType::I32, number }),
        }
    }

    /// The word of these elements, with zeros above.
    pub fn word(&mut self, dtype: DType, elements: &[Id]) -> Id {
        let (size, zero) = (dtype.bytes() as u32, self.add(Value::Const(Scalar::Int(0))));
        self.add(Value::Word([0, 1, 2, 3].map(|at| match elements.get((at / size) as usize) {
            Some(&of) => Byte { of, dtype, number: at % size },
            None => Byte { of: zero, dtype: DType::I32, number: at },
        })))
    }

    /// The element of this type that starts at a byte of a word.
    pub fn element(&mut self, word: Id, dtype: DType, start: u32) -> Id {
        let all = self.bytes(word);
        let Some(bytes) = all.get(start as usize..start as usize + dtype.bytes() as usize) else {
            return self.unknown();
        };
        let first = bytes[0];
        if (0..).zip(bytes).any(|(at, byte)| *byte != Byte { number: first.number + at, ..first }) {
            return self.unknown();
        }
        match self[first.of] {
            _ if first.dtype == dtype => first.of,
            Value::Unreached => first.of,
            Value::Labelled(own, _) if self.is_zero(own) && first.dtype.bytes() == dtype.bytes() => first.of,
            Value::Const(value) => {
                self.add(Value::Const(Scalar::from_bits(dtype, value.to_bits(first.dtype) >> (8 * first.number))))
            }
            _ => self.add(Value::Bytes(first, dtype)),
        }
    }

    /// Whether it is an integer with no bit set, which is a zero of any type.
    pub fn is_zero(&self, value: Id) -> bool {
        self.as_constant(value) == Some(Scalar::Int(0))
    }

    /// A value as an element of this type.
    pub fn rounded(&mut self, dtype: DType, value: Id) -> Id {
        if self.is_element_of(dtype, value) { value } else { self.map(Func::Cast(dtype), &[value]) }
    }

    fn is_element_of(&self, dtype: DType, value: Id) -> bool {
        match &self[value] {
            Value::Read { dtype: own, .. } | Value::Shared { dtype: own, .. } => *own == dtype,
            Value::Const(value) => value.cast(dtype) == *value,
            _ => self.guarded(value).is_some_and(|(_, arms)| arms.iter().all(|&arm| self.is_element_of(dtype, arm))),
        }
    }

    /// The word with each element changed, given the byte at which it starts.
    pub fn each_element(&mut self, word: Id, mut change: impl FnMut(&mut Self, Byte, u32) -> Id) -> Id {
        let mut bytes = self.bytes(word);
        for (at, own) in (0u32..).zip(bytes) {
            let first = at.checked_sub(own.number).map(|start| (start, self.bytes(word)[start as usize]));
            bytes[at as usize].of = match first.filter(|(_, first)| *first == Byte { number: 0, ..own }) {
                Some((start, _)) if start < at => bytes[start as usize].of,
                Some(_) => change(self, own, at),
                None => self.unknown(),
            };
        }
        self.add(Value::Word(bytes))
    }

    /// One of two words. The one that a branch has written says what its elements are.
    pub fn choose_word(&mut self, condition: Id, [then, otherwise]: [Id; 2]) -> Id {
        let is_typed = matches!(self[then], Value::Word(_));
        self.each_element(if is_typed { then } else { otherwise }, |this, Byte { dtype, .. }, start| {
            let [a, b] = [then, otherwise].map(|word| this.element(word, dtype, start));
            this.map(Func::Select, &[condition, a, b])
        })
    }

    /// `a * b + c` in each half.
    pub fn fused_pairs(&mut self, dtype: DType, words: [Id; 3]) -> Id {
        let halves = [0, 2].map(|start| {
            let [a, b, c] = words.map(|word| {
                let element = self.element(word, dtype, start);
                self.call(element, Func::Cast(dtype)).filter(|&[own]| self.is_small(own)).map_or(element, |[own]| own)
            });
            let product = self.map(Func::Mul, &[a, b]);
            let value = match () {
                _ if self.is_real(c, -0.0) => product,
                _ if self.is_real(b, -1.0) => self.map(Func::Sub, &[c, a]),
                _ => self.map(Func::Add, &[product, c]),
            };
            self.map(Func::Cast(dtype), &[value])
        });
        self.word(dtype, &halves)
    }

    /// Whether it is a field or the difference of two, which 16 bits hold exactly.
    fn is_small(&self, value: Id) -> bool {
        let is_field = |id: Id| matches!(self[id], Value::Field { .. });
        is_field(value) || self.call::<2>(value, Func::Sub).is_some_and(|both| both.into_iter().all(is_field))
    }
}
