//! What a compiled kernel takes of a multiprocessor, read from its cubin so that no GPU is needed.

use elf::ElfBytes;
use elf::endian::LittleEndian;

/// `.nv.info` is a list of records: a format, an attribute and two bytes, which in this format count those that follow.
const SIZED: u8 = 4;
/// Attributes whose value is a function's symbol and a number, of four bytes each.
const REGISTERS: u8 = 0x2f;
const STACK_BYTES: u8 = 0x12;

/// Of each thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resources {
    pub registers: u32,
    /// What did not fit in registers.
    pub local_bytes: u32,
}

impl Resources {
    /// Of a cubin with one kernel.
    pub(crate) fn of(cubin: &[u8]) -> Option<Resources> {
        let file = ElfBytes::<LittleEndian>::minimal_parse(cubin).ok()?;
        let (mut records, _) = file.section_data(&file.section_header_by_name(".nv.info").ok()??).ok()?;
        let (mut registers, mut local_bytes) = (None, None);
        while let Some((&[format, attribute, low, high], rest)) = records.split_first_chunk() {
            let length = if format == SIZED { u16::from_le_bytes([low, high]) } else { 0 };
            let (value, rest) = rest.split_at_checked(length.into())?;
            let number = value.last_chunk().map(|&bytes| u32::from_le_bytes(bytes));
            match attribute {
                REGISTERS => registers = registers.max(number),
                STACK_BYTES => local_bytes = local_bytes.max(number),
                _ => {}
            }
            records = rest;
        }
        Some(Resources { registers: registers?, local_bytes: local_bytes? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Compiler;

    #[test]
    fn a_kernel_spills_when_its_values_exceed_its_registers() {
        // Two blocks of 1024 threads leave each thread 32 registers, and 64 values are live at once.
        let source = |bounds: &str| {
            format!(
                "extern \"C\" __global__ void __launch_bounds__({bounds}) reverse(volatile float* x) {{
                    float held[64];
                    _Pragma(\"unroll\") for (int i = 0; i < 64; i++) held[i] = x[i];
                    _Pragma(\"unroll\") for (int i = 0; i < 64; i++) x[i] = held[63 - i];
                }}"
            )
        };
        for chip in ["sm_80", "sm_90a"] {
            let of = |bounds| Resources::of(&Compiler::new(chip).unwrap().cubin(&source(bounds)).unwrap()).unwrap();
            let (roomy, tight) = (of("32, 1"), of("1024, 2"));
            assert!((64..96).contains(&roomy.registers) && roomy.local_bytes == 0, "{roomy:?}");
            assert!(tight.registers == 32 && tight.local_bytes >= 4 * 32, "{tight:?}");
        }
        assert_eq!(Resources::of(b"\x7fELF"), None);
    }
}
