<system version="1">
  <cpu numaid="1" affinity="00000003,00000000">
    <pci busid="0000:90:00.0" class="0x030200">
      <gpu dev="2"><nvlink target="0000:05:00.0" count="18" tclass="0x068000"/></gpu>
    </pci>
  </cpu>
  <cpu numaid="0" affinity="00000000,0000000f">
    <pci busid="0000:10:00.0" class="0x060400">
      <pci busid="0000:12:00.0" class="0x030200">
        <gpu dev="0"><nvlink target="0000:05:00.0" count="18" tclass="0x068000"/></gpu>
      </pci>
      <pci busid="0000:13:00.0" class="0x020700">
        <nic><net name="mlx5_0" port="1"/><net name="mlx5_1" port="2"/></nic>
      </pci>
      <pci busid="0000:14:00.0" class="0x060400">
        <pci busid="0000:16:00.0" class="0x030200">
          <gpu dev="1"><nvlink target="0000:06:00.0" count="18" tclass="0x068000"/></gpu>
        </pci>
      </pci>
    </pci>
  </cpu>
</system>
