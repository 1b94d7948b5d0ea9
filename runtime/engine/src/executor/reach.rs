//! Tells each GPU which of the host's experts it can fetch, and the host which of them each GPU has.

use artifact::{Home, Slice};

use crate::gpu::Gpus;
use crate::loaded::Loaded;

/// Writes the reach of each of these banks.
pub(super) fn publish(gpus: &mut dyn Gpus, loaded: &Loaded, banks: Vec<(usize, Vec<u64>)>) -> Result<(), String> {
    // Neighbours go as one, since each write costs a call of the driver.
    let mut writes: Vec<(Slice, Vec<u8>)> = Vec::new();
    for (bank, addresses) in banks {
        let Some(reach) = loaded.program.banks[bank].reach else { continue };
        let bytes = addresses.into_iter().flat_map(u64::to_le_bytes);
        match writes.last_mut() {
            Some((first, all)) if first.buffer == reach.buffer && first.offset + all.len() as u64 == reach.offset => {
                all.extend(bytes);
            }
            _ => writes.push((reach, bytes.collect())),
        }
    }
    for (Slice { buffer, offset, .. }, bytes) in writes {
        let Home::Gpu(gpu) = loaded.program.buffer(buffer).home else { continue };
        gpus.write(gpu, buffer, offset as usize, &bytes)?;
    }
    Ok(())
}

/// Decoding shows the host what enters a GPU's cache, and not what leaves it.
pub(super) fn survey(gpus: &mut dyn Gpus, loaded: &Loaded) -> Result<(), String> {
    for (index, bank) in loaded.program.banks.iter().enumerate().filter(|_| !loaded.weights.is_whole()) {
        let Some(slots) = bank.slots else { continue };
        let Home::Gpu(gpu) = loaded.program.buffer(slots.buffer).home else { continue };
        let bytes = gpus.read(gpu, slots.buffer, loaded.locate(slots))?;
        loaded.weights.note_residents(index, bytes.as_chunks::<8>().0.iter().map(|pair| pair[..4] != [u8::MAX; 4]));
    }
    Ok(())
}

/// A bank that lies in place is fetched by its items' numbers, so any address but zero will do.
pub(super) fn publish_whole(gpus: &mut dyn Gpus, loaded: &Loaded) -> Result<(), String> {
    let banks = loaded.program.banks.iter().enumerate().filter(|(_, bank)| {
        let home = bank.reach.map(|reach| loaded.program.buffer(reach.buffer).home);
        matches!(home, Some(Home::Gpu(gpu)) if loaded.weights.is_whole() && gpus.reaches(loaded, gpu, bank.weights))
    });
    let banks = banks.map(|(index, bank)| (index, vec![1; bank.count()])).collect();
    publish(gpus, loaded, banks)
}
