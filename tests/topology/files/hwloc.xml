<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x0000000f" complete_cpuset="0x0000000f" nodeset="0x00000101" complete_nodeset="0x00000101" allowed_cpuset="0x0000000f" allowed_nodeset="0x00000101" gp_index="31">
    <object type="Package" os_index="0" cpuset="0x00000003" complete_cpuset="0x00000003" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="17">
      <object type="NUMANode" os_index="0" cpuset="0x00000003" complete_cpuset="0x00000003" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="14"/>
      <object type="PU" os_index="0" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="15"/>
      <object type="PU" os_index="1" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="16"/>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[10-14]" gp_index="8">
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[11-14]" pci_busid="0000:10:01.0" pci_type="0604 [1000:c030] [0000:0000] 00" gp_index="7">
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[12-14]" pci_busid="0000:11:00.0" pci_type="0604 [1000:c030] [0000:0000] 00" gp_index="6">
            <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[13-13]" pci_busid="0000:12:00.0" pci_type="0604 [1000:c030] [0000:0000] 00" gp_index="2">
              <object type="PCIDev" pci_busid="0000:13:00.0" pci_type="0302 [10de:20b5] [0000:0000] 00" gp_index="1">
                <object type="OSDev" name="nvml0" osdev_type="1" gp_index="100">
                  <info name="GPUModel" value="NVIDIA A100 80GB PCIe"/>
                </object>
              </object>
            </object>
            <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[14-14]" pci_busid="0000:12:01.0" pci_type="0604 [1000:c030] [0000:0000] 00" gp_index="5">
              <object type="PCIDev" pci_busid="0000:14:00.0" pci_type="0207 [15b3:101b] [0000:0000] 00" gp_index="4">
                <object type="OSDev" name="mlx5_0" osdev_type="3" gp_index="3"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[20-21]" gp_index="11">
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[21-21]" pci_busid="0000:20:01.0" pci_type="0604 [1000:c030] [0000:0000] 00" gp_index="10">
          <object type="PCIDev" pci_busid="0000:21:00.0" pci_type="0302 [10de:20b5] [0000:0000] 00" gp_index="9">
            <object type="OSDev" name="nvml1" osdev_type="1" gp_index="101">
              <info name="GPUModel" value="NVIDIA A100 80GB PCIe"/>
            </object>
          </object>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[30-30]" gp_index="13">
        <object type="PCIDev" pci_busid="0000:30:00.0" pci_type="0300 [1a03:2000] [0000:0000] 00" gp_index="12"/>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x0000000c" complete_cpuset="0x0000000c" nodeset="0x00000100" complete_nodeset="0x00000100" gp_index="30">
      <object type="NUMANode" os_index="8" cpuset="0x0000000c" complete_cpuset="0x0000000c" nodeset="0x00000100" complete_nodeset="0x00000100" gp_index="27"/>
      <object type="PU" os_index="2" cpuset="0x00000004" complete_cpuset="0x00000004" nodeset="0x00000100" complete_nodeset="0x00000100" gp_index="28"/>
      <object type="PU" os_index="3" cpuset="0x00000008" complete_cpuset="0x00000008" nodeset="0x00000100" complete_nodeset="0x00000100" gp_index="29"/>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[80-83]" gp_index="26">
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[81-81]" pci_busid="0000:80:01.0" pci_type="0604 [1000:c030] [0000:0000] 00" gp_index="19">
          <object type="PCIDev" pci_busid="0000:81:00.0" pci_type="0302 [10de:20b5] [0000:0000] 00" gp_index="18">
            <object type="OSDev" name="nvml2" osdev_type="1" gp_index="102">
              <info name="GPUModel" value="NVIDIA A100 80GB PCIe"/>
            </object>
          </object>
        </object>
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[82-82]" pci_busid="0000:80:02.0" pci_type="0604 [1000:c030] [0000:0000] 00" gp_index="22">
          <object type="PCIDev" pci_busid="0000:82:00.0" pci_type="0207 [15b3:101b] [0000:0000] 00" gp_index="21">
            <object type="OSDev" name="mlx5_10" osdev_type="3" gp_index="20"/>
          </object>
        </object>
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[83-83]" pci_busid="0000:80:03.0" pci_type="0604 [1000:c030] [0000:0000] 00" gp_index="25">
          <object type="PCIDev" pci_busid="0000:83:00.0" pci_type="0207 [15b3:101b] [0000:0000] 00" gp_index="24">
            <object type="OSDev" name="mlx5_9" osdev_type="3" gp_index="23"/>
          </object>
        </object>
      </object>
    </object>
  </object>
  <distances2 type="OSDev" nbobjs="3" kind="9" name="NVLinkBandwidth" indexing="gp">
    <indexes length="12">100 101 102 </indexes>
    <u64values length="46">1000000 300000 0 300000 1000000 0 0 0 1000000 </u64values>
  </distances2>
</topology>
