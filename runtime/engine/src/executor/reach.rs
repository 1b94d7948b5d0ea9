//! Tells each GPU which of the host's experts it can fetch.

use artifact::Home;

use crate::gpu::Gpus;
use crate::loaded::Loaded;

/// Writes the reach of each of these banks.
pub(super) fn publish(gpus: &mut dyn Gpus, loaded: &Loaded, banks: Vec<(usize, Vec<u64>)>) -> Result<(), String> {
    for (bank, addresses) in banks {
        let Some(reach) = loaded.program.banks[bank].reach else { continue };
        let Home::Gpu(gpu) = loaded.program.buffer(reach.buffer).home else { continue };
        let bytes: Vec<u8> = addresses.into_iter().flat_map(u64::to_le_bytes).collect();
        gpus.write(gpu, reach.buffer, reach.offset as usize, &bytes)?;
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
