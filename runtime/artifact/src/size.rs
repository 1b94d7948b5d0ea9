//! A number of bytes, as people read and write it.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub u64);

impl ByteSize {
    /// So that what is shown is enough, when a user gives it back.
    pub fn at_least(bytes: u64) -> Self {
        let step = if bytes < 1 << 30 { f64::from(1 << 20) } else { f64::from(1 << 30) / 100.0 };
        Self((((bytes as f64 + 1.0) / step).ceil() * step) as u64)
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.0 as f64;
        f.pad(&match self.0.checked_ilog2().unwrap_or(0) {
            0..10 => format!("{bytes} B"),
            10..20 => format!("{:.0} KiB", bytes / f64::from(1 << 10)),
            20..30 => format!("{:.1} MiB", bytes / f64::from(1 << 20)),
            _ => format!("{:.2} GiB", bytes / f64::from(1 << 30)),
        })
    }
}

/// Reads `4GB` (powers of 1,000), or `3.5 GiB` and `4G` (powers of 1,024), in any letter case.
impl FromStr for ByteSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(lower.len()));
        let unit_bytes = match unit {
            "b" => Some(1u64),
            "kb" => Some(1_000),
            "mb" => Some(1_000_000),
            "gb" => Some(1_000_000_000),
            "tb" => Some(1_000_000_000_000),
            "k" | "kib" => Some(1 << 10),
            "m" | "mib" => Some(1 << 20),
            "g" | "gib" => Some(1 << 30),
            "t" | "tib" => Some(1 << 40),
            _ => None,
        };
        match (number.trim().parse::<f64>(), unit_bytes) {
            (Ok(number), Some(unit)) if (0.0..1e15).contains(&(number * unit as f64)) => {
                Ok(Self((number * unit as f64) as u64))
            }
            _ => Err(format!("{text:?} is not a size; write a number and a unit, such as 3.5GiB or 4GB")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_least_size_is_enough_as_it_is_shown() {
        for bytes in [0, 147_850_000, (1 << 30) - 1, 1 << 30, 1_965_000_001, 57_123_456_789] {
            let ByteSize(shown) = ByteSize::at_least(bytes).to_string().parse().unwrap();
            assert!((bytes..bytes + (11 << 20)).contains(&shown), "{bytes}");
        }
    }

    #[test]
    fn sizes_are_read_with_their_units() {
        assert_eq!("3.5GiB".parse(), Ok(ByteSize(7 << 29)));
        assert_eq!(" 4 gb ".parse(), Ok(ByteSize(4_000_000_000)));
        assert_eq!("512M".parse(), Ok(ByteSize(512 << 20)));
        for bad in ["", "4", "GiB", "-1GiB", "4,5GB", "1e30gb", "nan gb"] {
            assert!(bad.parse::<ByteSize>().is_err(), "{bad}");
        }
    }
}
