ENTRY(main)
PHDRS { code PT_LOAD FLAGS(5); }
SECTIONS {
  . = 0x100000;
  .text : { *(.text.first) *(.text*) *(.rodata*) *(.data*) *(.bss*) *(.got*) } :code
  /DISCARD/ : { *(.eh_frame) *(.note*) *(.comment) *(.init_array) }
}
