#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| _ = shardgate_fuzz::resource(input));
