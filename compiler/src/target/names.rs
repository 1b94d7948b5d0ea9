//! Finds the built-in card that a person or the driver names.

use super::{Card, Target};

/// Without spaces, dashes, capitals and brands.
fn bare(name: &str) -> String {
    let letters: String = name.to_lowercase().chars().filter(|&c| !c.is_whitespace() && !"-_".contains(c)).collect();
    let brands = ["nvidia", "geforce", "tesla", "jetson", "gtx", "rtx"];
    brands.iter().fold(letters.as_str(), |rest, brand| rest.strip_prefix(brand).unwrap_or(rest)).to_owned()
}

pub(super) fn built_in_card(name: &str) -> Result<Card, String> {
    let (cards, wanted) = (Target::built_in(), bare(name));
    cards.iter().find(|card| bare(&card.name) == wanted).cloned().ok_or_else(|| {
        let names: Vec<&str> = cards.iter().map(|card| card.name.as_str()).collect();
        format!("there is no card named {name:?}; use auto, cpu, a TOML file, or one of {}", names.join(", "))
    })
}

/// Whether the name of an sm_75 card is that of an RTX or a T4, and not a GTX 16, an MX or a T400.
pub(super) fn is_turing_with_tensor_cores(name: &str) -> bool {
    let model = bare(name);
    name.to_lowercase().contains("rtx") || model.starts_with("20") || model == "t4"
}

/// The profile of a card that the driver reports. Laptop parts and cut-down ones have none, whatever their number.
pub(super) fn profile_of(reported: &str, processors: usize) -> Option<Card> {
    let is_about_memory = |word: &&str| word.ends_with("GB") || word.starts_with("HBM");
    let name: String = reported.split_whitespace().filter(|word| !is_about_memory(word)).collect();
    // Every Orin module has one name under CUDA, and one under Vulkan.
    built_in_card(if name == "Orin" || name.contains("TegraOrin") { "orin-nano" } else { &name })
        .ok()
        .filter(|card| card.processors == processors)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_some_turing_cards_have_tensor_cores() {
        assert!(["Quadro RTX 4000", "2070super", "Tesla T4"].into_iter().all(is_turing_with_tensor_cores));
        let plain = ["NVIDIA GeForce GTX 1650 Ti", "NVIDIA T400", "Quadro T2000", "GeForce MX550", "mine"];
        assert!(!plain.into_iter().any(is_turing_with_tensor_cores));
    }

    #[test]
    fn reported_cards_match_their_own_profile_or_none() {
        for (reported, processors, profile) in [
            ("GeForce GTX 1050 Ti", 6, Some("1050ti")),
            ("NVIDIA GeForce GTX 1050 Ti with Max-Q Design", 6, None),
            ("NVIDIA GeForce GTX 1060 6GB", 10, Some("1060")),
            ("NVIDIA GeForce GTX 1060 3GB", 9, None),
            ("NVIDIA GeForce RTX 3060", 28, Some("3060")),
            ("NVIDIA GeForce RTX 3060 Laptop GPU", 28, None),
            ("NVIDIA GeForce RTX 3060 Ti", 38, Some("3060ti")),
            ("NVIDIA GeForce RTX 4070 Ti SUPER", 66, Some("4070tisuper")),
            ("Tesla T4", 40, Some("t4")),
            ("NVIDIA L40S", 142, None),
            ("Orin", 8, Some("orin-nano")),
            ("Orin", 16, None),
            ("NVIDIA Tegra Orin (nvgpu)", 8, Some("orin-nano")),
            ("NVIDIA H100 80GB HBM3", 132, Some("h100")),
            ("NVIDIA H100 PCIe", 114, None),
        ] {
            assert_eq!(profile_of(reported, processors).map(|card| card.name).as_deref(), profile, "{reported}");
        }
    }
}
